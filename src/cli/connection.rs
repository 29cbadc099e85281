//! The connection of a subcommand about one key, to a cache, a router or memcached.

use std::io;

use clap::Args;

use crate::net::blocking::BlockingConnection;
use crate::net::exchange::exchange;
use crate::protocol::upstream::Codec;
use crate::protocol::{OwnedReply, Reply, Request};
use crate::server::{BackendCredentials, CredentialOptions, StartError};
use crate::topology::Address;

/// The flags that say which server to ask.
#[derive(Args)]
pub struct ServerOptions {
    /// A cache or a router, as HOST:PORT or unix:PATH
    #[arg(short, long, value_name = "HOST:PORT", default_value = "127.0.0.1:11211")]
    pub server: Address,

    /// Reach it by TLS; its certificate must have this name, or else its host
    #[arg(long, value_name = "NAME", num_args = 0..=1, require_equals = true)]
    tls: Option<Option<String>>,

    #[command(flatten)]
    credentials: CredentialOptions,
}

impl ServerOptions {
    /// Makes one request. A refusal is an error.
    pub fn ask(&self, request: &Request) -> Result<OwnedReply, StartError> {
        let credentials = BackendCredentials::read(&self.credentials).map_err(StartError::Usage)?;
        let reply = self.exchange(request, &credentials).map_err(|error| {
            StartError::Unavailable(format!("cannot ask {}: {error}", self.server))
        })?;
        match reply.get() {
            Reply::Failed(failure) => Err(self.refusal(failure.line())),
            Reply::Error(line) => Err(self.refusal(&line.escape_ascii().to_string())),
            _ => Ok(reply),
        }
    }

    pub fn refusal(&self, answer: &str) -> StartError {
        StartError::Unavailable(format!("{} answers {answer}", self.server))
    }

    fn exchange(
        &self,
        request: &Request,
        credentials: &BackendCredentials,
    ) -> io::Result<OwnedReply> {
        let tls = credentials.begin_tls(tls_name(&self.tls, &self.server).as_deref())?;
        let mut wire =
            BlockingConnection::to_server(&self.server, tls, credentials.login.as_ref())?;
        let (mut codec, mut answer) = (Codec::default(), None);
        exchange(&mut wire, &mut codec, &mut |_, _| {})?;
        if let Err(failure) = codec.push(request, 0) {
            return Ok(OwnedReply::new(&Reply::Failed(failure)));
        }
        exchange(&mut wire, &mut codec, &mut |_, reply| answer = Some(OwnedReply::new(reply)))?;
        answer.ok_or_else(|| io::Error::other("it gave no answer"))
    }
}

/// The name that the server's certificate must have, if `--tls` was given.
pub fn tls_name(flag: &Option<Option<String>>, address: &Address) -> Option<String> {
    match (flag, address) {
        (Some(name), Address::Tcp { host, .. }) => name.clone().or(Some(host.clone())),
        _ => None,
    }
}
