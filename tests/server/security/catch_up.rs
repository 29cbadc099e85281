//! The connections on which routers and clients pass `catch_up` on.

use lookaside::{Builder, Error};

use super::Secrets;
use super::backends::{GUARDED, PASS};
use crate::harness::{Deployment, Launch, PATIENCE};

/// Only the server itself can say that it follows nothing.
#[tokio::test]
async fn catch_up_reaches_a_server_that_asks_for_a_login_and_a_certificate() {
    let (secrets, answer) = (Secrets::new(), "SERVER_ERROR nothing here follows a database");
    let server = secrets.give(Launch::new(), GUARDED).start();
    let address = server.addresses("tls")[0].to_string();
    let file = format!("tls = true\npool.default.servers = ['{address}']");
    let deployment = Deployment::new(&file, &[]);
    let router = secrets.give(deployment.used_by(Launch::new()), PASS).start();
    assert_eq!(router.connect().ask("catch_up 60000|"), answer);

    let builder = Builder::servers([&address]).timeout(PATIENCE).login("ada", "secret");
    let builder = builder.tls(None).tls_roots(secrets.path("ca.pem"));
    let builder = builder.tls_certificate(secrets.path("client.pem"), secrets.path("client.pem"));
    let client = builder.build().await.unwrap();
    assert_eq!(client.catch_up(PATIENCE).await, Err(Error::Refused(answer.into())));
}
