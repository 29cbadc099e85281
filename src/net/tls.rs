//! TLS to a cache or a router, and the PEM files that TLS to a database needs too.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};

use crate::base::text_file;

/// A client's chain of certificates, and its key.
pub type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// The paths of the PEM files for outgoing TLS.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    /// The authorities to trust, in place of the system's.
    pub roots: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl Tls {
    /// Reads the files. The server's chain and its name are always verified.
    pub fn config(&self) -> Result<Arc<ClientConfig>, String> {
        let roots = self.roots.as_deref().map(certificates).transpose()?;
        let builder =
            builder()?.with_root_certificates(roots.map_or_else(system_roots, root_store));
        let (Some(identity), Some(chain), Some(key)) =
            (self.identity()?, &self.certificate, &self.key)
        else {
            return Ok(Arc::new(builder.with_no_client_auth()));
        };
        let config = builder.with_client_auth_cert(identity.0, identity.1);
        config.map(Arc::new).map_err(|error| format!("{chain:?} with the key {key:?}: {error}"))
    }

    pub fn identity(&self) -> Result<Option<Identity>, String> {
        match (&self.certificate, &self.key) {
            (None, None) => Ok(None),
            (Some(chain), Some(key)) => Ok(Some((certificates(chain)?, private_key(key)?))),
            _ => Err("sslcert and sslkey go together; an authority's file is sslrootcert".into()),
        }
    }
}

pub fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, String> {
    ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())
}

pub fn system_roots() -> RootCertStore {
    root_store(rustls_native_certs::load_native_certs().certs)
}

pub fn root_store(roots: Vec<CertificateDer>) -> RootCertStore {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots);
    store
}

pub fn server_name(name: &str) -> io::Result<ServerName<'static>> {
    ServerName::try_from(name.to_owned()).map_err(io::Error::other)
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(&read_pem(path)?).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => Err(format!("{path:?} has no PEM certificate")),
        all => all.map_err(|error| format!("{path:?}: {error}")),
    }
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(&read_pem(path)?)
        .map_err(|error| format!("{path:?} has no unencrypted PEM private key: {error}"))
}

fn read_pem(path: &Path) -> Result<Vec<u8>, String> {
    text_file::read(path).map(String::into_bytes).map_err(|error| format!("{path:?}: {error}"))
}
