//! TLS to a cache or a router, and the PEM files that every use of TLS needs.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};

use crate::base::text_file;

/// A chain of certificates, and its key.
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
        let roots = self.roots.as_deref().map(authorities).transpose()?;
        let builder = builder()?.with_root_certificates(roots.unwrap_or_else(system_roots));
        let (Some(identity), Some(chain), Some(key)) =
            (self.identity()?, &self.certificate, &self.key)
        else {
            return Ok(Arc::new(builder.with_no_client_auth()));
        };
        let certified = certified_key(identity)
            .map_err(|cause| format!("{chain:?} with the key {key:?}: {cause}"))?;
        Ok(Arc::new(builder.with_client_cert_resolver(certified)))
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

/// Pairs a chain with its key. rustls's own check that they belong together refuses X.509 version 1.
pub fn certified_key((chain, key): Identity) -> Result<Arc<SingleCertAndKey>, &'static str> {
    let key = aws_lc_rs::sign::any_supported_type(&key).map_err(|_| {
        "the key is damaged, or is none of RSA with 2048 to 8192 bits, \
         ECDSA on P-256, P-384 or P-521, and Ed25519"
    })?;
    // A root may have any version. Its public key comes without the header of the DER sequence.
    let as_root = root_store(chain.iter().take(1).cloned().collect());
    let leaf = as_root.roots.first().ok_or("the first certificate is not valid X.509")?;
    let expected = &leaf.subject_public_key_info[..];
    if expected.is_empty() || key.public_key().is_some_and(|own| !own.ends_with(expected)) {
        return Err("the key does not belong to the first certificate");
    }
    Ok(Arc::new(CertifiedKey::new(chain, key).into()))
}

/// The authorities in a file, of which at least one must be usable.
pub fn authorities(path: &Path) -> Result<RootCertStore, String> {
    let roots = Some(root_store(certificates(path)?)).filter(|roots| !roots.is_empty());
    roots.ok_or_else(|| format!("{path:?} has no valid X.509 certificate"))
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
        all => all.map_err(|error| format!("{path:?} is not valid PEM: {}", pem_fault(&error))),
    }
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(&read_pem(path)?).map_err(|error| match error {
        pem::Error::NoItemsFound => format!("{path:?} has no unencrypted PEM private key"),
        _ => format!("{path:?} has no unencrypted PEM private key: {}", pem_fault(&error)),
    })
}

/// The library's own messages list a line's bytes as numbers.
fn pem_fault(error: &pem::Error) -> &'static str {
    match error {
        pem::Error::MissingSectionEnd { .. } => "an END line is missing",
        pem::Error::IllegalSectionStart { .. } => "a BEGIN line is malformed",
        pem::Error::Base64Decode(_) => "a section is encrypted, or is not base64",
        _ => "a section cannot be read",
    }
}

fn read_pem(path: &Path) -> Result<Vec<u8>, String> {
    text_file::read(path).map(String::into_bytes).map_err(|error| format!("{path:?}: {error}"))
}
