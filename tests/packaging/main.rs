//! The Debian package, the container examples, and the scripts for operators.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;

mod container;
mod debian;
mod flame_graph;
mod guided;
mod tune;

use std::path::Path;
use std::process::Command;

fn script(name: &str) -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts").join(name))
}

/// Runs a program that must fail, and returns its standard error.
#[track_caller]
fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded");
    String::from_utf8(output.stderr).unwrap()
}
