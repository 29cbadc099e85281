//! Asks one router for `stats lag`.

use std::io;

use tokio::time::timeout;

use crate::invalidation::LagReport;
use crate::net::catch_up::connection::{Connection, MAX_SILENCE, connect, exchange, read_line};
use crate::protocol::{Failure, printable};
use crate::server::roles::RouterRole;
use crate::server::roles::catch_up::RouterTls;
use crate::topology::Address;

const MAX_ROWS: usize = 10_000;

/// `None` if that router follows no database. `idle` keeps the connection, with the name that TLS
/// has checked.
pub async fn ask(
    router: &'static RouterRole,
    address: &Address,
    idle: &mut Option<(Connection, Option<String>)>,
) -> io::Result<Option<LagReport>> {
    let name = router.shared_router.snapshot().tls_name(address).map(str::to_owned);
    let ask = async {
        let mut connection = match idle.take().filter(|(_, checked)| *checked == name) {
            Some((connection, _)) => connection,
            None => {
                connect(address, name.as_deref(), &router.shared_router, RouterTls(router)).await?
            }
        };
        let report = read_report(&mut connection).await?;
        *idle = Some((connection, name));
        Ok(report)
    };
    timeout(MAX_SILENCE, ask).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

async fn read_report(connection: &mut Connection) -> io::Result<Option<LagReport>> {
    let mut line = exchange(connection, b"stats lag\r\n").await?;
    if line == Failure::UnknownStats.line().as_bytes() {
        return Ok(None);
    }
    let mut report = LagReport::default();
    for _ in 0..MAX_ROWS {
        if line == b"END" {
            return Ok(Some(report));
        }
        let row = str::from_utf8(&line).ok().and_then(|line| line.strip_prefix("STAT "));
        let Some((name, value)) = row.and_then(|row| row.rsplit_once(' ')) else { break };
        report.note(name, value);
        line = read_line(connection).await?;
    }
    Err(io::Error::other(format!("it answers {}", printable(&line))))
}
