//! mcrouter's `--ssl-port`.

use super::Secrets;
use crate::harness::Launch;

const SERVER: &str = "--ssl-port -1 --server-pem-cert-path @server.pem";

#[test]
fn the_tls_port_is_beside_the_plain_one_or_alone() {
    let secrets = Secrets::new();
    let router = Launch::bare().flags("-u root --num-proxies 1 --asynclog-disable").arguments([
        "--config-str",
        r#"{ "pools": { "A": { "servers": ["local"] } }, "route": "PoolRoute|A" }"#,
    ]);
    let both = format!("-p -1 {SERVER} --server-pem-key-path @server.pem");
    let both = secrets.give(router.clone(), &both).start();
    both.connect().set("k", "v");
    assert_eq!(secrets.connect(both.addresses("tls")[0], None).ask("get k|"), "VALUE k 0 1");

    let older = "--ssl-port -1 --pem-cert-path @server.pem --pem-key-path @server.pem \
                 --pem-ca-path @ca.pem";
    let alone = secrets.give(router, older).start();
    assert_eq!(alone.addresses("tcp"), []);
    let address = alone.addresses("tls")[0];
    assert_eq!(secrets.connect(address, None).ask("get k|"), "END");
    assert_ne!(secrets.connect(address, Some(&Secrets::new())).ask("get k|"), "END");
}

#[test]
fn clients_can_be_made_to_show_a_certificate() {
    let secrets = Secrets::new();
    let launch = secrets.give(Launch::new(), SERVER).flags("--ssl-require-peer-certs");
    let server = secrets.give(launch.clone(), "--server-pem-ca-path @ca.pem").start();
    let address = server.addresses("tls")[0];
    assert_eq!(secrets.connect(address, Some(&secrets)).ask("get k|"), "END");
    assert_ne!(secrets.connect(address, None).ask("get k|"), "END");

    launch.assert_refused(64, "needs --server-pem-ca-path");
    Launch::new().flags("--ssl-port 0 --ssl-require-peer-certs").assert_refused(64, "other than 0");
    Launch::new().flags("--ssl-port -1").assert_refused(64, "needs --server-pem-cert-path");
}
