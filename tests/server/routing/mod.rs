//! Routers in front of real servers.

mod config;
mod failure;
mod handles;
mod hashes;
mod isolation;
mod macros;
mod mcrouter_flags;
mod mcrouter_stats;
mod moves;
mod peers;
mod placeholders;
mod pools;
mod protocols;
mod proxies;
mod twemproxy;

use crate::harness::{Client, Server, wait_until};

fn health(client: &mut Client, server: &Server) -> String {
    client.stats("servers")[&server.address().to_string()].clone()
}

fn await_all_up(client: &mut Client) {
    wait_until("every server is up", || client.stat("num_servers_down") == 0);
}

/// The servers that `__mcrouter__.route` names.
fn route(client: &mut Client, arguments: &str) -> Vec<String> {
    client.ask(&format!("get __mcrouter__.route({arguments})|"));
    std::iter::repeat_with(|| client.line()).take_while(|line| line != "END").collect()
}

/// Returns the token.
fn miss_with_lease(client: &mut Client, key: &str) -> u64 {
    let token =
        client.ask(&format!("lease-get {key}|")).split(' ').nth(2).unwrap().parse().unwrap();
    client.line();
    client.expect("END|");
    token
}

fn await_move(client: &mut Client) {
    wait_until("the move is over", || client.stat("router_moving") == 0);
}
