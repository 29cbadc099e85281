//! The library, against real servers.

mod commands;
mod datagrams;
mod look_aside;
mod relay;
mod tags;

use std::time::Duration;

use lookaside::{Builder, Client, Error};

use crate::harness::{Launch, PATIENCE, Server};

const HOUR: Duration = Duration::from_secs(3600);

fn with_udp() -> Server {
    Launch::new().flags("-U -1").start()
}

/// A busy machine makes nothing time out.
async fn patient(builder: Builder) -> Client {
    builder.timeout(PATIENCE).hot_miss_patience(PATIENCE).build().await.unwrap()
}

async fn client_of(server: &Server) -> Client {
    patient(Builder::servers([server.address().to_string()])).await
}

/// Its loader gives `value`.
async fn read(client: &Client, key: &str, value: &str) -> String {
    let loaded = client.get_or_load(key, HOUR, |_| async { Ok::<_, Error>(value.into()) }).await;
    String::from_utf8(loaded.unwrap()).unwrap()
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.expect("it never happens");
}
