//! Why AF_XDP cannot serve an interface.

use std::io;

/// Each message follows the name of the interface.
#[derive(Debug, thiserror::Error)]
pub enum XdpError {
    #[error("there is no such interface")]
    NoInterface,
    #[error("it is not an Ethernet interface")]
    NotEthernet,
    #[error("none of the UDP addresses is on it; give -l one of its addresses")]
    NoAddress,
    #[error("--xdp-allow has no network of the same IP version as the addresses on it")]
    NoSenders,
    #[error("its MTU is {mtu}, and a reply's datagrams need {needed}")]
    SmallMtu { mtu: usize, needed: usize },
    #[error("there are too many addresses, ports and networks for one XDP program")]
    TooLong,
    #[error("it has another XDP program, which stays")]
    OtherProgram,
    #[error("its queue {0} has another AF_XDP socket")]
    OtherSocket(u32),
    #[error("cannot {action}: {source}{}", hint(.source))]
    System { action: &'static str, source: io::Error },
}

impl XdpError {
    pub(super) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self::System { action, source: error.into() }
    }
}

fn hint(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "; it needs root, or CAP_BPF, CAP_NET_ADMIN and CAP_NET_RAW, and seccomp must allow bpf"
        }
        Some(libc::EAFNOSUPPORT) => "; it needs the address families AF_XDP and AF_NETLINK",
        Some(libc::ENOBUFS) => "; each queue needs 6 MB of the memlock limit (ulimit -l)",
        Some(libc::EINVAL | libc::ENOSYS) => {
            "; it needs Linux 6.1, and the card's driver may have logged a cause (dmesg)"
        }
        _ => "",
    }
}
