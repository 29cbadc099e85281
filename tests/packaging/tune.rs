//! Every run is given a root of its own, so none can change this machine.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::run_tool;
use crate::{complaint, script};

const STATE: &str = "run/lookaside-tune/state.json";
const RMEM: &str = "proc/sys/net/core/rmem_max";
/// A name that Linux allows, and that a shell would act on.
const CARD: &str = "e'$(id);*";

/// Each setting as it is at first, and as `--cpus 2-3,33` should leave it.
const SETTINGS: &[(&str, &str, &str)] = &[
    ("proc/irq/40/smp_affinity_list", "0-39", "0-39"),
    ("proc/irq/41/smp_affinity_list", "0-39", "2"),
    ("proc/irq/42/smp_affinity_list", "0", "3"),
    ("proc/irq/50/smp_affinity_list", "0-39", "0-39"),
    ("sys/class/net/CARD/queues/rx-0/rps_cpus", "00,00000000", "2,0000000c"),
    ("sys/class/net/CARD/queues/rx-1/rps_cpus", "02,0000000c", "02,0000000c"),
    ("sys/class/net/CARD/queues/tx-0/xps_cpus", "00,00000000", "2,00000004"),
    ("sys/class/net/CARD/queues/tx-1/xps_cpus", "00,00000000", "8"),
    ("sys/class/net/lo/queues/rx-0/rps_cpus", "0", "0"),
    (RMEM, "212992", "4194304"),
    ("proc/sys/net/core/somaxconn", "65535", "65535"),
    ("sys/devices/system/cpu/cpu1/cpufreq/scaling_governor", "powersave", "powersave"),
    ("sys/devices/system/cpu/cpu2/cpufreq/scaling_governor", "powersave", "performance"),
    ("proc/sys/kernel/numa_balancing", "1", "0"),
    ("proc/sys/kernel/io_uring_disabled", "2", "2"),
];

const FACTS: &[(&str, &str)] = &[
    ("sys/devices/system/cpu/online", "0-39"),
    ("sys/devices/system/node/node0/cpulist", "0-19"),
    ("sys/devices/system/node/node1/cpulist", "20-39"),
    ("sys/class/net/CARD/device/numa_node", "1"),
    ("sys/class/net/CARD/device/msi_irqs/40", "msix"),
    ("sys/class/net/CARD/device/msi_irqs/41", "msix"),
    ("sys/class/net/CARD/device/msi_irqs/42", "msix"),
    (
        "proc/interrupts",
        "40: 0 PCI-MSI mlx5_async0@pci:0000:3b:00.0\n41: 0 PCI-MSI mlx5_comp0@pci:0000:3b:00.0\n\
         42: 0 PCI-MSI mlx5_comp1@pci:0000:3b:00.0\n50: 0 PCI-MSI other-TxRx-0",
    ),
    ("proc/7/comm", "lookaside"),
    ("proc/7/limits", "Max locked memory         65536     65536     bytes"),
];

struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        FACTS.iter().for_each(|(path, text)| host.write(path, text));
        SETTINGS.iter().for_each(|(path, text, _)| host.write(path, text));
        host
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path.replace("CARD", CARD))
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), format!("{text}\n")).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap().trim().into()
    }

    /// Another process writes it, since a file that a test has open cannot be run.
    fn install(&self, program: &str, body: &str) {
        self.write("source", &format!("#!/bin/sh\ncd \"${{0%/*}}/..\"\n{body}"));
        let target = self.path(&format!("bin/{program}"));
        run_tool(Command::new("install").arg("-D").arg(self.path("source")).arg(target));
    }

    fn tune(&self, flags: &str) -> Command {
        let mut command = script("tune");
        command.arg("--root").arg(self.0.path()).args(flags.split_whitespace());
        command
    }

    #[track_caller]
    fn assert_untouched(&self) {
        SETTINGS.iter().for_each(|(path, text, _)| assert_eq!(self.read(path), *text, "{path}"));
        assert!(!self.path(STATE).exists());
    }

    #[track_caller]
    fn assert_tuned(&self) {
        SETTINGS.iter().for_each(|(path, _, text)| assert_eq!(self.read(path), *text, "{path}"));
    }
}

#[test]
fn the_report_changes_nothing_and_is_a_script_that_does() {
    let host = Host::new();
    let report = run_tool(&mut host.tune("--cpus 2-3,33"));
    host.assert_untouched();
    for advice in ["process 7 may lock 64 KB", "--cpus 20-39", "span nodes", "io_uring_disabled"] {
        assert!(report.contains(advice), "{report}");
    }
    assert_eq!(run_tool(Command::new("sh").args(["-ec", &report])), "");
    host.assert_tuned();
    let report = run_tool(&mut host.tune("--cpus 2-3,33"));
    assert!(report.lines().all(|line| line.starts_with('#')), "{report}");
}

#[test]
fn undo_restores_what_was_there_before_the_first_apply() {
    let host = Host::new();
    run_tool(&mut host.tune("--cpus 2-3,33 --apply"));
    host.assert_tuned();
    run_tool(&mut host.tune("--cpus 1-2 --irq-cpus 8-9 --apply"));
    assert_eq!(host.read("proc/irq/42/smp_affinity_list"), "9");
    assert_eq!(host.read("sys/class/net/CARD/queues/rx-0/rps_cpus"), "0");
    assert_eq!(host.read("sys/class/net/CARD/queues/tx-0/xps_cpus"), "2");
    run_tool(&mut host.tune("--undo"));
    host.assert_untouched();
    assert!(run_tool(&mut host.tune("--undo")).contains("nothing to undo"));
}

#[test]
fn huge_pages_are_restored_to_the_mode_that_was_chosen() {
    let (host, path) = (Host::new(), "sys/kernel/mm/transparent_hugepage/shmem_enabled");
    host.write(path, "always within_size advise never [deny] force");
    run_tool(&mut host.tune("--only huge-pages --apply"));
    assert_eq!([host.read(path), host.read(RMEM)], ["advise", "212992"]);
    run_tool(&mut host.tune("--undo"));
    assert_eq!(host.read(path), "deny");
}

#[test]
fn a_failure_stops_no_other_change_and_can_be_tried_again() {
    let host = Host::new();
    host.write("proc/9/comm", "irqbalance");
    host.install("systemctl", "echo refused >&2; exit 1");
    assert!(complaint(&mut host.tune("--cpus 2-3,33 --apply")).contains("irqbalance: refused"));
    host.assert_tuned();
    assert!(complaint(&mut host.tune("--undo")).contains("start irqbalance"));
    assert_eq!(host.read(RMEM), "212992");
    host.install("systemctl", "echo \"$@\" >called");
    assert_eq!(run_tool(&mut host.tune("--undo")), "systemctl start irqbalance\n");
    assert_eq!(host.read("called"), "start irqbalance");
    host.assert_untouched();
}

#[test]
fn a_run_that_is_killed_in_a_change_is_undone() {
    let host = Host::new();
    host.write("queues", "1");
    let ethtool = r#"[ "$1" = --show-channels ] &&
        exec printf 'Combined:\t8\nCurrent hardware settings:\nRX:\tn/a\nCombined:\t1\n'
        echo "$3 $4" >queues; [ "$4" = 1 ] || kill -KILL $PPID"#;
    host.install("ethtool", ethtool);
    complaint(&mut host.tune("--cpus 0-3 --apply"));
    assert_eq!(host.read("queues"), "combined 4");
    run_tool(&mut host.tune("--undo"));
    assert_eq!(host.read("queues"), "combined 1");
    host.assert_untouched();
}

#[test]
fn bad_input_is_refused_before_any_change() {
    let host = Host::new();
    for (flags, cause) in [
        ("--cpus 3-2", "ranges"),
        ("--cpus 1024", "below 1024"),
        ("--cpus 1,0-2", "twice"),
        ("--irq-cpus 40", "not online"),
        ("--interface ../net/lo", "no interface"),
        ("--undo", "not allowed"),
    ] {
        assert!(complaint(host.tune(flags).arg("--apply")).contains(cause), "{flags}");
    }
    for (state, cause) in [(r#"{"version": 2}"#, "version 2"), ("{", "damaged")] {
        host.write(STATE, state);
        assert!(complaint(&mut host.tune("--apply")).contains(cause));
        assert!(complaint(&mut host.tune("--undo")).contains(cause));
    }
    fs::remove_file(host.path(STATE)).unwrap();
    let directory = File::open(host.path(STATE).parent().unwrap()).unwrap();
    directory.lock().unwrap();
    assert!(complaint(&mut host.tune("--apply")).contains("is running"));
    host.assert_untouched();
}

/// Only the new namespace's interfaces are real.
#[test]
#[ignore = "only root may set RPS and XPS"]
fn the_kernel_takes_the_queues_and_steering_of_a_veth() {
    let host = Host(tempfile::tempdir().unwrap());
    host.write("sys/devices/system/cpu/online", "0-1");
    host.install("ethtool", "exec /usr/sbin/ethtool \"$@\"");
    fs::create_dir(host.path("sysfs")).unwrap();
    fs::create_dir(host.path("sys/class")).unwrap();
    symlink("../../sysfs/class/net", host.path("sys/class/net")).unwrap();
    let steps = r#"PATH=$PATH:/usr/sbin
        mount -t sysfs sysfs sysfs
        ip link add "$1" numrxqueues 4 numtxqueues 4 type veth peer name peer
        ethtool --set-channels "$1" rx 1 tx 1
        show() { ls "sys/class/net/$1/queues" | xargs; }
        "$0" --root . --interface "$1" --apply >&2
        show "$1"; sed 's/^[0,]*//' "sys/class/net/$1/queues/"tx-*/xps_cpus
        "$0" --root . --undo >&2
        show "$1"
        rps() { sed 's/^[0,]*//' "sys/class/net/$1/queues/rx-0/rps_cpus"; }
        "$0" --root . --interface "$1" --only steering --apply >&2; rps "$1"
        "$0" --root . --undo >&2; rps "$1""#;
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "sh", "-ec", steps]);
    command.arg(script("tune").get_program()).arg(CARD).current_dir(host.0.path());
    assert_eq!(run_tool(&mut command), "rx-0 rx-1 tx-0 tx-1\n1\n2\nrx-0 tx-0\n3\n\n");
}
