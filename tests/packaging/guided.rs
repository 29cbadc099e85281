//! The choice between the profile-guided build and the plain one. A script stands in for cargo.

use std::os::unix::fs::PermissionsExt;
use std::{env, fs};

use crate::{complaint, script};

#[test]
fn an_unfit_llvm_profdata_is_found_before_any_build_and_can_give_the_plain_one() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (cargo, calls) = (directory.path().join("cargo"), directory.path().join("cargo.calls"));
    fs::write(&cargo, "#!/bin/sh\necho \"$*\" >>\"$0.calls\"\n").unwrap();
    fs::set_permissions(&cargo, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", directory.path().display(), env::var("PATH").unwrap());
    let build = |profdata| {
        let mut command = script("build-guided");
        command.env("PATH", &path).env("LLVM_PROFDATA", profdata).env("CARGO_TARGET_DIR", "out");
        command.env("TMPDIR", directory.path());
        command
    };
    // `true` claims success, but writes nothing that rustc can use.
    for profdata in ["absent", "true"] {
        assert!(complaint(&mut build(profdata)).contains("found no llvm-profdata"));
    }
    assert!(!calls.exists());

    let output = build("false").arg("--or-plain").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && log.lines().count() == 1, "{log}");
    assert_eq!(output.stdout, b"out/release\n");
    assert_eq!(fs::read_to_string(calls).unwrap(), "build --locked --release --bins\n");
}
