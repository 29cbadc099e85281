//! Logins and TLS.

mod backends;
mod logins;
mod tls;
mod tls_port;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use crate::harness::{Launch, PATIENCE};

const LOGIN: &str = "set any 0 0 10|ada secret|";
const NAME: &str = "cache.test";

/// `accounts`, an authority's `ca.pem`, and `server.pem` and `client.pem`, which have their keys.
struct Secrets {
    directory: TempDir,
    authority: CertifiedIssuer<'static, KeyPair>,
}

struct TlsClient(BufReader<StreamOwned<ClientConnection, TcpStream>>);

impl Secrets {
    fn new() -> Self {
        let (directory, mut params) = (TempDir::new().unwrap(), CertificateParams::default());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let secrets = Self { directory, authority };
        secrets.write("accounts", "ada:secret\nbob:two words:and a colon\n");
        secrets.write("ca.pem", secrets.authority.pem());
        secrets.write("server.pem", secrets.issue(&[NAME, "127.0.0.1"]));
        secrets.write("client.pem", secrets.issue(&["client.test"]));
        secrets
    }

    fn issue(&self, names: &[&str]) -> String {
        let params = CertificateParams::new(Vec::from_iter(names.iter().map(|it| it.to_string())));
        let key = KeyPair::generate().unwrap();
        params.unwrap().signed_by(&key, &self.authority).unwrap().pem() + &key.serialize_pem()
    }

    fn path(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// `@` stands for the directory.
    fn give(&self, launch: Launch, flags: &str) -> Launch {
        launch.flags(&flags.replace('@', &self.path("")))
    }

    fn connect(&self, address: SocketAddr, shows: Option<&Self>) -> TlsClient {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.der().clone()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_root_certificates(roots);
        let config = match shows.map(|owner| owner.path("client.pem")) {
            Some(path) => {
                let chain = vec![CertificateDer::from_pem_file(&path).unwrap()];
                let key = PrivateKeyDer::from_pem_file(&path).unwrap();
                builder.with_client_auth_cert(chain, key).unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        let tls = ClientConnection::new(Arc::new(config), NAME.try_into().unwrap()).unwrap();
        let socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        TlsClient(BufReader::new(StreamOwned::new(tls, socket)))
    }
}

impl TlsClient {
    fn connections_so_far(&mut self) -> u64 {
        self.0.get_mut().write_all(b"stats\r\n").unwrap();
        let lines = (&mut self.0).lines().map(Result::unwrap).take_while(|line| line != "END");
        let count = |line: String| line.strip_prefix("STAT total_connections ")?.parse().ok();
        lines.filter_map(count).last().unwrap()
    }

    /// The first line of the reply, or the error.
    fn ask(&mut self, request: &str) -> String {
        let mut line = String::new();
        let sent = self.0.get_mut().write_all(request.replace('|', "\r\n").as_bytes());
        match sent.and_then(|()| self.0.read_line(&mut line)) {
            Ok(_) => line.trim_end().into(),
            Err(error) => error.to_string(),
        }
    }

    /// All that comes before the server closes, which it must announce.
    fn rest(&mut self) -> String {
        let mut rest = String::new();
        self.0.read_to_string(&mut rest).unwrap();
        rest.replace("\r\n", "|")
    }
}
