//! `scripts/demo`, with this build's programs.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::harness::{built, run_tool};

fn demo(files: &TempDir) -> Command {
    // A shell's background job ignores SIGINT, and so would the script.
    let mut command = Command::new("env");
    command.args(["--default-signal=INT", "scripts/demo", "--pace", "1", "--rate", "50"]);
    command.env("PROGRAMS", built("")).env("TMPDIR", files.path());
    command
}

/// The command lines of the processes that it started.
fn processes(files: &TempDir) -> Vec<String> {
    let own = format!("TMPDIR={}/", files.path().display());
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let all = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let started = all.filter(|path| read(path.join("environ")).contains(&own));
    started.map(|path| read(path.join("cmdline"))).collect()
}

#[track_caller]
fn assert_nothing_is_left(files: &TempDir) {
    assert_eq!(processes(files), [""; 0]);
    assert_eq!(fs::read_dir(files).unwrap().count(), 0);
}

#[test]
fn it_goes_through_every_event_with_no_stale_read() {
    let files = TempDir::new().unwrap();
    let output = run_tool(&mut demo(&files));
    assert_eq!(output.lines().filter(|line| line.starts_with("--- ")).count(), 6, "{output}");
    assert!(output.ends_with("with no error and 0 stale reads.\n"), "{output}");
    assert!(!output.contains("\n0 pages"), "{output}");
    assert_nothing_is_left(&files);
}

#[test]
fn it_cleans_up_after_ctrl_c() {
    let files = TempDir::new().unwrap();
    let mut script = demo(&files).process_group(0).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(script.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("kill -9")));
    let running = processes(&files).concat();
    let memory_file = running.split('\0').find(|word| word.starts_with("/dev/shm/")).unwrap();
    killpg(Pid::from_raw(script.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(script.wait().unwrap().code(), Some(130));
    assert_nothing_is_left(&files);
    assert!(!fs::exists(memory_file).unwrap());
}
