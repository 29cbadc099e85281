//! Black-box tests: each starts its own server and talks to it over sockets.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;

mod bench;
mod buffers;
mod client;
mod clients;
mod cores;
mod demo;
mod differential;
mod drivers;
mod flags;
mod flash;
mod guards;
mod large;
mod leases;
mod limits;
mod listening;
mod memory;
mod observing;
mod pipeline;
mod pressure;
mod process;
mod protocols;
mod python;
mod restart;
mod routing;
mod security;
mod stats;
mod takeover;
mod text;
mod udp;
mod xdp;
