use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use lookaside::{Builder, Client, Error, Fill};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::{HOUR, client_of, patient, read, until, with_udp};
use crate::harness::{Launch, Server, private_address};

/// Returns once its loader has begun. That gives what is sent to it.
async fn begin_load(
    client: &Client,
    key: &'static str,
) -> (oneshot::Sender<Result<Vec<u8>, Error>>, JoinHandle<Result<Vec<u8>, Error>>) {
    let (client, (begin, begun), (finish, finished)) =
        (client.clone(), oneshot::channel(), oneshot::channel());
    let load = |_| async {
        begin.send(()).unwrap();
        match finished.await {
            Ok(outcome) => outcome,
            Err(_) => pending().await,
        }
    };
    let task = tokio::spawn(async move { client.get_or_load(key, HOUR, load).await });
    begun.await.unwrap();
    (finish, task)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_herd_in_several_processes_loads_once() {
    for server in [with_udp(), Server::memcached()] {
        let (clients, loads) =
            (join_all((0..4).map(|_| client_of(&server))).await, Arc::new(AtomicU32::new(0)));
        let call = |client: &Client| {
            let (client, loads) = (client.clone(), Arc::clone(&loads));
            let load = |_| async move {
                tokio::time::sleep(Duration::from_millis(20)).await;
                Ok::<_, Error>(loads.fetch_add(1, SeqCst).to_string().into())
            };
            tokio::spawn(async move { client.get_or_load("k", HOUR, load).await.unwrap() })
        };
        assert!(
            join_all(clients.iter().cycle().take(200).map(call))
                .await
                .into_iter()
                .all(|value| value.unwrap() == b"0")
        );
        assert_eq!(loads.load(SeqCst), 1);
    }
}

async fn cancel_before_the_lease_comes(server: &Server, client: &Client, key: &str) {
    server.freeze();
    let mut reading = Box::pin(read(client, key, "unused"));
    // The second poll rings for the driver, which takes the request during the yield.
    for _ in 0..2 {
        assert!(futures_util::poll!(&mut reading).is_pending());
        tokio::task::yield_now().await;
    }
    server.signal(nix::sys::signal::SIGCONT);
}

#[tokio::test]
async fn with_no_cache_callers_share_a_load_but_none_that_began_before_them() {
    let client = patient(Builder::servers([private_address().to_string()])).await;
    let (finish, first) = begin_load(&client, "k").await;
    let load = async |_| {
        tokio::time::sleep(Duration::from_millis(20)).await;
        Ok::<_, Error>("new".into())
    };
    let later = join_all((0..10).map(|_| client.get_or_load("k", HOUR, load)));
    let release = async {
        until(async || client.stats().misses > 10).await;
        finish.send(Ok("old".into())).unwrap();
    };
    assert_eq!(tokio::join!(later, release).0, vec![Ok("new".into()); 10]);
    assert_eq!((first.await.unwrap().unwrap(), client.stats().loads), ("old".into(), 2));
}

#[tokio::test]
async fn a_value_that_was_deleted_while_it_loaded_is_not_stored() {
    for server in [with_udp(), Server::memcached()] {
        let client = client_of(&server).await;
        let (finish, slow) = begin_load(&client, "k").await;
        client.delete("k").await.unwrap();
        assert_eq!(read(&client, "k", "new").await, "new");
        finish.send(Ok("old".into())).unwrap();
        assert_eq!(slow.await.unwrap().unwrap(), b"old");
        assert_eq!(server.connect().get("k").unwrap(), "new");
    }
}

#[tokio::test]
async fn a_loader_that_fails_or_is_cancelled_frees_its_key_at_once() {
    let server = Launch::new().flags("-U -1 --lease-seconds 3600").start();
    let (client, other) = (client_of(&server).await, client_of(&server).await);
    let (finish, failing) = begin_load(&client, "failed").await;
    finish.send(Err(Error::Config("the database is down".into()))).unwrap();
    assert!(failing.await.unwrap().is_err());
    begin_load(&client, "cancelled").await.1.abort();
    cancel_before_the_lease_comes(&server, &client, "early").await;
    until(async || client.stats().misses == 3).await;
    for key in ["failed", "cancelled", "early"] {
        read(&other, key, "v").await;
        assert_eq!(server.connect().get(key).unwrap(), "v");
    }
}

#[tokio::test]
async fn a_hot_miss_takes_the_stale_value_if_it_may_and_else_waits_only_so_long() {
    let server = Launch::new().flags("-U -1 --stale-seconds 3600 --lease-seconds 3600").start();
    let client = client_of(&server).await;
    let impatient = Builder::servers([server.address().to_string()])
        .hot_miss_patience(Duration::from_millis(20))
        .build()
        .await
        .unwrap();
    server.connect().check("set k 0 0 3|old|delete k|", "STORED|DELETED|");
    let _loading = begin_load(&client, "k").await;
    let stale =
        client.get_or_load("k", Fill::ttl(HOUR).accept_stale(), |_| pending::<Result<_, Error>>());
    assert_eq!(stale.await.unwrap(), b"old");
    assert_eq!(
        (read(&impatient, "k", "own").await, server.connect().get("k")),
        ("own".into(), None)
    );
}

#[tokio::test]
async fn the_many_key_form_loads_just_what_missed_together() {
    let server = with_udp();
    let (client, mut calls) = (client_of(&server).await, Vec::new());
    server.connect().set("b", "cached");
    let load = |keys: Vec<String>, _| {
        calls.push(keys.clone());
        async move { Ok::<_, Error>(keys.iter().map(|key| key.to_uppercase().into()).collect()) }
    };
    let values = client.get_or_load_many(&["a", "b", "c", "a"], HOUR, load).await.unwrap();
    assert_eq!(
        (values.join(&b' '), calls),
        ("A cached C A".into(), vec![vec!["a".to_owned(), "c".into()]])
    );
    let short =
        client.get_or_load_many(&["x", "y"], HOUR, |_, _| async { Ok::<_, Error>(Vec::new()) });
    assert!(matches!(short.await, Err(Error::WrongCount { keys: 2, .. })));
}

#[tokio::test]
async fn a_lease_that_comes_after_its_client_is_dropped_is_given_back() {
    let server = Launch::new().flags("-U -1 --lease-seconds 3600").start();
    let client = client_of(&server).await;
    cancel_before_the_lease_comes(&server, &client, "k").await;
    drop(client);
    let runtime = tokio::runtime::Handle::current();
    until(async || runtime.metrics().num_alive_tasks() == 0).await;
    assert_eq!(server.connect().stat("cmd_get"), 1);
    read(&client_of(&server).await, "k", "v").await;
    assert_eq!(server.connect().get("k").as_deref(), Some("v"));
}

#[tokio::test]
async fn a_cancelled_call_frees_a_lease_that_came_in_a_reply_too_large_for_udp() {
    let server = Launch::new().flags("-U -1 --lease-seconds 3600").start();
    let client = client_of(&server).await;
    read(&client, "first", "v").await;
    server.connect().set("k", &"x".repeat(200_000));
    server.connect().check("delete k|", "DELETED|");
    cancel_before_the_lease_comes(&server, &client, "k").await;
    until(async || client.stats().misses == 2).await;
    read(&client, "k", "v").await;
    assert_eq!(server.connect().get("k").as_deref(), Some("v"));
}

#[tokio::test]
async fn a_loader_that_hangs_does_not_hold_up_others_for_ever() {
    let client = patient(Builder::servers([private_address().to_string()])).await;
    let _hanging = begin_load(&client, "k").await;
    assert_eq!(read(&client, "k", "own").await, "own");
}
