//! The flags for serving UDP by AF_XDP.

use clap::Args;

use crate::io::xdp::Cidr;

/// The interface whose UDP requests go around the kernel's stack, and whose requests those are.
#[derive(Debug, Args)]
pub struct XdpOptions {
    /// Serve the ports of -U on this interface by AF_XDP, around the kernel's stack and its
    /// firewall; needs root at the start
    #[arg(long = "xdp", id = "xdp", value_name = "INTERFACE")]
    pub interface: Option<String>,

    /// Networks whose requests --xdp takes, such as 10.0.0.0/8; the kernel gets all others; repeat
    /// it, or use commas [default: the interface's subnets]
    #[arg(long = "xdp-allow", value_name = "CIDR", value_delimiter = ',', requires = "xdp")]
    pub allowed_senders: Vec<Cidr>,
}
