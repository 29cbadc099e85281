//! Black-box tests: each starts its own server and talks to it over sockets.

#[macro_use]
mod harness;

mod bench;
mod clients;
mod cores;
mod drivers;
mod pressure;
mod process;
mod text;
mod udp;
