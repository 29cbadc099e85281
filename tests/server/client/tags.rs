use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures_util::future::join_all;
use lookaside::{Builder, Client, Error, Source};

use super::{HOUR, client_of, patient};
use crate::harness::{Deployment, Launch, Server, private_address, run_tool};
use crate::python::python;

/// Its loader gives `value`.
async fn read(client: &Client, key: &str, tags: &[&str], value: &str) -> String {
    let load = |_, _| async { Ok::<_, Error>(value.into()) };
    String::from_utf8(client.get_or_load_tagged(key, tags, HOUR, load).await.unwrap()).unwrap()
}

#[tokio::test]
async fn a_value_misses_once_any_tag_is_deleted_even_during_its_load() {
    for server in [Launch::new().flags("--guard-fills tag:").start(), Server::memcached()] {
        let (client, tags) = (client_of(&server).await, ["tag:a", "tag:b"]);
        assert_eq!(read(&client, "k", &tags, "1").await, "1");
        assert_eq!(read(&client, "k", &tags, "unused").await, "1");
        client.delete("tag:b").await.unwrap();
        // Another value gives the tag a generation again.
        read(&client, "other", &["tag:b"], "").await;
        let overtaken = |_, _| async {
            client.delete("tag:a").await?;
            Ok::<_, Error>("2".into())
        };
        assert_eq!(client.get_or_load_tagged("k", &tags, HOUR, overtaken).await.unwrap(), b"2");
        assert_eq!(read(&client, "k", &tags, "3").await, "3");
        assert_eq!(read(&client, "k", &tags, "unused").await, "3");
        assert_eq!(read(&client, "k", &["tag:new"], "4").await, "4");
    }
}

#[tokio::test]
async fn a_page_gets_the_tags_of_its_parts_whether_they_hit_or_load() {
    let server = Launch::new().start();
    let client = client_of(&server).await;
    let page = async |text: &'static str| {
        let render = |_, page: lookaside::Dependencies| async move {
            page.add(&["tag:late"]).await?;
            let load = |_, _| async { Ok::<_, Error>(Vec::new()) };
            page.get_or_load("part", &["tag:part"], HOUR, load).await?;
            Ok::<_, Error>(text.into())
        };
        client.get_or_load_tagged("page", &[], HOUR, render).await.unwrap()
    };
    assert_eq!(page("0").await, b"0");
    for (tag, text) in [("tag:part", "1"), ("tag:late", "2"), ("tag:part", "3")] {
        client.delete(tag).await.unwrap();
        assert_eq!([page(text).await, page("unused").await], [text.as_bytes(); 2]);
    }
}

#[tokio::test]
async fn a_herd_loads_an_outdated_value_once() {
    let server = Launch::new().start();
    let (client, loads) = (client_of(&server).await, AtomicU32::new(0));
    let load = |_, _| async { Ok::<_, Error>(loads.fetch_add(1, SeqCst).to_string().into()) };
    for expected in [b"0", b"1"] {
        let herd = (0..20).map(|_| client.get_or_load_tagged("k", &["tag:a"], HOUR, load));
        assert!(join_all(herd).await.into_iter().all(|value| value.unwrap() == expected));
        client.delete("tag:a").await.unwrap();
    }
}

#[tokio::test]
async fn a_value_whose_tags_are_in_doubt_is_loaded_and_not_stored() {
    let server = Launch::new().start();
    let client = client_of(&server).await;
    client.set("tag:junk", "no generation", HOUR).await.unwrap();
    server.connect().ask("delete tag:held 600\r\n");
    let many: Vec<_> = (0..257).map(|number| format!("tag:{number}")).collect();
    for tags in [vec!["tag:junk"], vec!["tag:held"], many.iter().map(String::as_str).collect()] {
        assert_eq!(read(&client, "k", &tags, "1").await, "1");
        assert_eq!(client.get("k").await, Ok(None));
    }

    let load = |_, _| async { Ok::<_, Error>(Vec::new()) };
    let refusal = client.get_or_load_tagged("k", &["a b"], HOUR, load).await;
    assert!(matches!(refusal, Err(Error::InvalidKey { .. })));
    let absent = patient(Builder::servers([private_address().to_string()])).await;
    assert_eq!(read(&absent, "k", &["tag:a"], "1").await, "1");
}

#[tokio::test]
async fn in_a_replica_region_a_marked_tag_is_loaded_from_the_master_and_not_stored() {
    let servers = [Launch::new().start(), Launch::new().flags("-M").start()];
    let text = r#"
        master = "east"
        region.east.cluster.a.pool.default.servers = ["127.0.0.1:1"]
        [region.west]
        markers = "markers"
        pool.markers.servers = ["$1"]
        cluster.a.pool.default.servers = ["$0"]"#;
    let text = text.replace("127.0.0.1:1", &private_address().to_string());
    let deployment = Deployment::new(&text, &[&servers[0], &servers[1]]);
    let client = patient(Builder::deployment(&deployment.file, "west/a")).await;
    let load = |source: Source, _| async move { Ok::<_, Error>(format!("{source:?}").into()) };
    let source = async || client.get_or_load_tagged("k", &["tag:a"], HOUR, load).await.unwrap();

    let write = client.begin_write(&["tag:a"]).await.unwrap();
    assert_eq!(source().await, b"Master");
    write.rolled_back().await.unwrap();
    assert_eq!(source().await, b"Replica");
    assert_eq!(read(&client, "k", &["tag:a"], "unused").await, "Replica");
}

#[tokio::test]
async fn rust_and_python_read_what_the_other_wrote() {
    let servers = [Launch::new().start(), Server::memcached()];
    let deployment = Deployment::of_one_pool(&[&servers[0], &servers[1]]);
    let router = deployment.used_by(Launch::new()).start();
    let (client, tags) = (client_of(&router).await, ["tag:a", "tag:é"]);
    let in_python = |value: &str| {
        let script = "import sys, lookaside\n\
            cache = lookaside.Client(sys.argv[1], timeout=60)\n\
            value = cache.get_or_load('k', sys.argv[2].encode, ttl=600, tags=['tag:a', 'tag:é'])\n\
            sys.stdout.buffer.write(value)";
        run_tool(python().args(["-c", script, &router.address().to_string(), value]))
    };
    assert_eq!(read(&client, "k", &tags, "from\nRust").await, "from\nRust");
    assert_eq!(in_python("unused"), "from\nRust");
    client.delete("tag:é").await.unwrap();
    assert_eq!(in_python("from\nPython"), "from\nPython");
    assert_eq!(read(&client, "k", &tags, "unused").await, "from\nPython");
    client.delete("tag:a").await.unwrap();
    assert_eq!(read(&client, "k", &tags, "again").await, "again");
}
