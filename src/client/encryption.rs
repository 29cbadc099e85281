//! A client's TLS, or its refusal in a build without that feature.

use std::io;
use std::path::PathBuf;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

/// The PEM files that a client was given.
#[derive(Clone, Debug, Default)]
pub struct TlsFiles {
    pub roots: Option<PathBuf>,
    /// The client's certificate chain, and its key.
    pub certificate: Option<(PathBuf, PathBuf)>,
}

#[cfg(feature = "tls")]
impl TlsFiles {
    /// Checks that the files can be used. It blocks.
    pub fn check(&self) -> Result<(), String> {
        self.read().map(drop)
    }

    /// The files are read for each connection, so that new ones are noticed.
    pub async fn connect(
        self,
        name: &str,
        stream: TcpStream,
    ) -> io::Result<impl AsyncRead + AsyncWrite + use<>> {
        let config = tokio::task::spawn_blocking(move || self.read()).await?;
        let connector = tokio_rustls::TlsConnector::from(config.map_err(io::Error::other)?);
        connector.connect(crate::net::tls::server_name(name)?, stream).await
    }

    fn read(&self) -> Result<std::sync::Arc<rustls::ClientConfig>, String> {
        let (certificate, key) = self.certificate.clone().unzip();
        crate::net::tls::Tls { roots: self.roots.clone(), certificate, key }.config()
    }
}

#[cfg(not(feature = "tls"))]
impl TlsFiles {
    pub fn check(&self) -> Result<(), String> {
        Err("TLS needs the feature \"tls\" of the crate lookaside".into())
    }

    pub async fn connect(
        self,
        _name: &str,
        _stream: TcpStream,
    ) -> io::Result<impl AsyncRead + AsyncWrite + use<>> {
        Err::<TcpStream, _>(io::ErrorKind::Unsupported.into())
    }
}
