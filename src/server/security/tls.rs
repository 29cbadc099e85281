//! The server's certificates, as rustls takes them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::PrivateKeyDer;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::{TLS12, TLS13};
use rustls::{CipherSuite, ServerConfig, ServerConnection};

use crate::base::text_file;
use crate::net::tls;
use crate::server::config::{ClientCheck, TlsSettings};

/// Those of TLS 1.2, by OpenSSL's names. As there, `ssl_ciphers` leaves TLS 1.3 alone.
const CIPHERS: [(&str, CipherSuite); 6] = [
    ("ECDHE-ECDSA-AES128-GCM-SHA256", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-ECDSA-AES256-GCM-SHA384", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-ECDSA-CHACHA20-POLY1305", CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    ("ECDHE-RSA-AES128-GCM-SHA256", CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-RSA-AES256-GCM-SHA384", CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-RSA-CHACHA20-POLY1305", CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
];

/// The TLS configurations for new connections.
pub struct Certificates {
    pub settings: TlsSettings,
    loaded: RwLock<Loaded>,
}

struct Loaded {
    /// By [`ClientCheck`]. With no roots, there is only the first.
    configs: Vec<Arc<ServerConfig>>,
    at: Instant,
}

impl Certificates {
    pub fn read(settings: TlsSettings) -> Result<Self, String> {
        Ok(Self { loaded: RwLock::new(load(&settings)?), settings })
    }

    /// Open connections go on as they are.
    pub fn reload(&self) -> Result<(), String> {
        load(&self.settings).map(|loaded| *self.loaded.write() = loaded)
    }

    pub fn age(&self) -> Duration {
        self.loaded.read().at.elapsed()
    }

    pub fn begin(&self, check: ClientCheck) -> io::Result<ServerConnection> {
        let config = self.loaded.read().configs.get(check as usize).cloned();
        ServerConnection::new(config.ok_or(io::ErrorKind::Unsupported)?).map_err(io::Error::other)
    }
}

fn load(settings: &TlsSettings) -> Result<Loaded, String> {
    let provider = Arc::new(provider(settings.ciphers.as_deref())?);
    let TlsSettings { chain, key, .. } = settings;
    let certified = tls::certified_key((tls::certificates(chain)?, private_key(settings)?))
        .map_err(|cause| format!("{chain:?} with the key {key:?}: {cause}"))?;
    let mut verifiers = vec![WebPkiClientVerifier::no_client_auth()];
    if let Some(path) = &settings.roots {
        let roots = tls::authorities(path)?;
        let strict = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        for builder in [strict.clone().allow_unauthenticated(), strict] {
            verifiers.push(builder.build().map_err(|error| format!("{path:?}: {error}"))?);
        }
    }
    let versions = if settings.needs_tls13 { &[&TLS13][..] } else { &[&TLS13, &TLS12] };
    // Each has its own sessions, so that none is resumed on a stricter listener.
    let config = |verifier| {
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(versions)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(certified.clone());
        if !settings.resumes_sessions {
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        Ok(Arc::new(config))
    };
    let configs = verifiers.into_iter().map(config).collect::<Result<_, rustls::Error>>();
    let configs = configs.map_err(|error| format!("cannot set up TLS: {error}"))?;
    Ok(Loaded { configs, at: Instant::now() })
}

fn private_key(settings: &TlsSettings) -> Result<PrivateKeyDer<'static>, String> {
    let path = &settings.key;
    if !settings.key_is_der {
        return tls::private_key(path);
    }
    let bytes = text_file::read_bytes(path).map_err(|error| format!("{path:?}: {error}"))?;
    bytes.try_into().map_err(|error| format!("{path:?} is no DER private key: {error}"))
}

fn provider(ciphers: Option<&str>) -> Result<CryptoProvider, String> {
    let mut provider = aws_lc_rs::default_provider();
    let Some(ciphers) = ciphers else { return Ok(provider) };
    let find = |name| {
        let found = CIPHERS.iter().find(|(known, _)| *known == name).map(|&(_, suite)| suite);
        let known = CIPHERS.map(|(name, _)| name).join(":");
        found.ok_or(format!("-o ssl_ciphers: {name:?} is not one of {known}"))
    };
    let chosen = ciphers.split(':').map(find).collect::<Result<Vec<_>, _>>()?;
    provider.cipher_suites.retain(|it| it.tls13().is_some() || chosen.contains(&it.suite()));
    Ok(provider)
}
