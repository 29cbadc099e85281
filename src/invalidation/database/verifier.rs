//! Checks a database's certificate as libpq does. Caches and routers are never checked this way.
//!
//! webpki decides, except in three cases that it refuses and PostgreSQL's manual leads to: a
//! version 1 certificate, one that is its own root, and a host's name in the common name.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::certificate::Certificate;
use super::config::{Database, SslMode};
use crate::net::tls;

const MAX_INTERMEDIATES: u8 = 6;

#[derive(Debug)]
struct Verifier {
    /// With no roots, any certificate is accepted from a server that has its key.
    roots: Option<Roots>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
struct Roots {
    store: RootCertStore,
    /// The certificates of `sslrootcert`. The exceptions to webpki are not made for the system's
    /// roots.
    own: Vec<CertificateDer<'static>>,
}

impl Database {
    /// Reads the TLS files that the URL names.
    pub fn tls_config(&self) -> Result<Arc<ClientConfig>, String> {
        let builder = tls::builder()?;
        let provider = Arc::clone(builder.crypto_provider());
        let roots = match &self.tls.roots {
            Some(path) => {
                let own = tls::certificates(path)?;
                Some(Roots { store: tls::root_store(own.clone()), own })
            }
            None if self.ssl_mode >= SslMode::VerifyCa => {
                Some(Roots { store: tls::system_roots(), own: Vec::new() })
            }
            None => None,
        };
        let verifier = Verifier {
            roots,
            checks_name: self.ssl_mode == SslMode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        Ok(Arc::new(match self.tls.identity()? {
            None => builder.with_no_client_auth(),
            Some(identity) => {
                let key = tls::certified_key(identity)
                    .map_err(|error| format!("sslcert with sslkey: {error}"))?;
                builder.with_client_cert_resolver(key)
            }
        }))
    }
}

impl Verifier {
    fn verify_chain(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        roots: &Roots,
        now: UnixTime,
    ) -> Result<(), Error> {
        match Certificate::parse(der) {
            Ok(leaf) if leaf.is_self_issued() && roots.own.contains(der) => leaf.check_dates(now),
            Ok(leaf) if leaf.is_version_1() => {
                self.verify_version_1(&leaf, intermediates, roots, now)
            }
            _ => verify_server_cert_signed_by_trust_anchor(
                &ParsedCertificate::try_from(der)?,
                &roots.store,
                intermediates,
                now,
                self.algorithms.all,
            ),
        }
    }

    fn verify_version_1(
        &self,
        leaf: &Certificate,
        intermediates: &[CertificateDer],
        roots: &Roots,
        now: UnixTime,
    ) -> Result<(), Error> {
        let current = |all: &[CertificateDer]| -> Vec<Certificate> {
            let parsed = all.iter().flat_map(Certificate::parse);
            parsed.filter(|certificate| certificate.check_dates(now).is_ok()).collect()
        };
        let (roots, intermediates) = (current(&roots.own), current(intermediates));
        leaf.check_dates(now)?;
        let mut last = leaf;
        for below in 0..=MAX_INTERMEDIATES {
            let is_issuer = |issuer: &Certificate| issuer.has_issued(last, self.algorithms.all);
            // A root of version 1 has no way to say that it is an authority.
            let is_authority = |root: &&Certificate| {
                root.may_issue(below) || root.is_version_1() && root.is_self_issued()
            };
            if roots.iter().filter(is_authority).any(is_issuer) {
                return Ok(());
            }
            let next = intermediates.iter().find(|next| next.may_issue(below) && is_issuer(next));
            last = next.ok_or(CertificateError::UnknownIssuer)?;
        }
        Err(CertificateError::UnknownIssuer.into())
    }
}

fn verify_name(
    der: &CertificateDer,
    intermediates: &[CertificateDer],
    roots: &Roots,
    name: &ServerName,
) -> Result<(), Error> {
    // webpki applies an authority's name constraints only to the alternative names.
    let is_unconstrained =
        |der| Certificate::parse(der).is_ok_and(|authority| !authority.constrains_names());
    if !roots.own.is_empty()
        && Certificate::parse(der).is_ok_and(|leaf| leaf.has_common_name(name))
        && roots.store.roots.iter().all(|root| root.name_constraints.is_none())
        && intermediates.iter().all(is_unconstrained)
    {
        return Ok(());
    }
    let leaf = ParsedCertificate::try_from(der).map_err(|_| CertificateError::NotValidForName)?;
    verify_server_name(&leaf, name)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            self.verify_chain(der, intermediates, roots, now)?;
            if self.checks_name {
                verify_name(der, intermediates, roots, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if ParsedCertificate::try_from(der).is_ok() {
            return crypto::verify_tls12_signature(message, der, signed, &self.algorithms);
        }
        let leaf = Certificate::parse(der)?;
        let is_valid = self.algorithms.mapping.iter().any(|(scheme, algorithms)| {
            *scheme == signed.scheme && leaf.has_signed(message, signed.signature(), algorithms)
        });
        is_valid
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = match ParsedCertificate::try_from(der) {
            Ok(leaf) => leaf.subject_public_key_info(),
            Err(_) => Certificate::parse(der)?.public_key()?,
        };
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
