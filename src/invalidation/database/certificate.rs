//! Reads the X.509 certificates that OpenSSL accepts and webpki does not.

use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::{CertificateError, Error};
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::Version;
use x509_cert::der::asn1::AnyRef;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc5912;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName,
};
use x509_cert::spki::AlgorithmIdentifierOwned;

/// The signature algorithms that a check accepts.
pub type Algorithms<'a> = &'a [&'static dyn SignatureVerificationAlgorithm];

/// A parsed X.509 certificate, of any version.
pub struct Certificate(x509_cert::Certificate);

impl Certificate {
    pub fn parse(der: &CertificateDer) -> Result<Self, Error> {
        Decode::from_der(der).map(Self).map_err(|_| CertificateError::BadEncoding.into())
    }

    pub fn is_version_1(&self) -> bool {
        self.0.tbs_certificate().version() == Version::V1
    }

    pub fn is_self_issued(&self) -> bool {
        self.0.tbs_certificate().issuer() == self.0.tbs_certificate().subject()
    }

    pub fn public_key(&self) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
        let der = self.0.tbs_certificate().subject_public_key_info().to_der();
        Ok(der.map_err(|_| CertificateError::BadEncoding)?.into())
    }

    pub fn check_dates(&self, now: UnixTime) -> Result<(), Error> {
        let validity = self.0.tbs_certificate().validity();
        if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
            return Err(CertificateError::NotValidYet.into());
        }
        if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
            return Err(CertificateError::Expired.into());
        }
        Ok(())
    }

    /// Whether this certificate's key made the signature, with one of these algorithms.
    pub fn has_signed(&self, message: &[u8], signature: &[u8], algorithms: Algorithms) -> bool {
        let key = self.0.tbs_certificate().subject_public_key_info();
        let Some(key_bytes) = key.subject_public_key.as_bytes() else { return false };
        algorithms.iter().any(|algorithm| {
            is_same(&key.algorithm, &algorithm.public_key_alg_id())
                && algorithm.verify_signature(key_bytes, message, signature).is_ok()
        })
    }

    pub fn has_issued(&self, Self(other): &Self, algorithms: Algorithms) -> bool {
        let signed = other.tbs_certificate();
        if signed.issuer() != self.0.tbs_certificate().subject() {
            return false;
        }
        let (Ok(message), Some(signature)) = (signed.to_der(), other.signature().as_bytes()) else {
            return false;
        };
        algorithms.iter().any(|&algorithm| {
            is_same(signed.signature(), &algorithm.signature_alg_id())
                && self.has_signed(&message, signature, &[algorithm])
        })
    }

    /// Whether this is an authority that may have this many others between itself and a server. An
    /// authority with a restriction that is not checked here may issue nothing.
    pub fn may_issue(&self, authorities_below: u8) -> bool {
        let signed = self.0.tbs_certificate();
        let is_unchecked = signed.extensions().into_iter().flatten().any(|extension| {
            [NameConstraints::OID, ExtendedKeyUsage::OID].contains(&extension.extn_id)
                || extension.critical
                    && ![BasicConstraints::OID, KeyUsage::OID].contains(&extension.extn_id)
        });
        let is_authority = matches!(
            signed.get_extension::<BasicConstraints>(),
            Ok(Some((_, BasicConstraints { ca: true, path_len_constraint: most })))
                if most.is_none_or(|most| authorities_below <= most)
        );
        let may_sign = signed
            .get_extension::<KeyUsage>()
            .is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()));
        is_authority && may_sign && !is_unchecked
    }

    pub fn constrains_names(&self) -> bool {
        self.0.tbs_certificate().filter_extensions::<NameConstraints>().next().is_some()
    }

    /// The common name counts only if no alternative name is a host's.
    pub fn has_common_name(&self, host: &ServerName) -> bool {
        let signed = self.0.tbs_certificate();
        let is_host = |name: &GeneralName| {
            matches!(name, GeneralName::DnsName(_) | GeneralName::IpAddress(_))
        };
        let counts = signed
            .get_extension::<SubjectAltName>()
            .is_ok_and(|names| names.is_none_or(|(_, names)| !names.0.iter().any(is_host)));
        let (true, Ok(Some(name))) = (counts, signed.subject().common_name()) else { return false };
        match (name.value().strip_prefix("*."), host) {
            (Some(domain), ServerName::DnsName(host)) => {
                host.as_ref().split_once('.').is_some_and(|(_, of)| of.eq_ignore_ascii_case(domain))
            }
            _ => name.value().eq_ignore_ascii_case(&host.to_str()),
        }
    }
}

/// rustls gives an algorithm's identifier without the header of its sequence.
fn is_same(identifier: &AlgorithmIdentifierOwned, contents: &[u8]) -> bool {
    let Ok(der) = identifier.to_der() else { return false };
    AnyRef::from_der(&der).is_ok_and(|sequence| sequence.value() == contents)
}

/// The data of a `tls-server-end-point` channel binding (RFC 5929): the certificate's digest by the
/// hash of its own signature, with SHA-256 in place of MD5 and SHA-1.
pub fn end_point_hash(der: &CertificateDer) -> Option<Vec<u8>> {
    Some(match Certificate::parse(der).ok()?.0.signature_algorithm().oid {
        rfc5912::MD_5_WITH_RSA_ENCRYPTION
        | rfc5912::SHA_1_WITH_RSA_ENCRYPTION
        | rfc5912::SHA_256_WITH_RSA_ENCRYPTION
        | rfc5912::ECDSA_WITH_SHA_256 => Sha256::digest(der).to_vec(),
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => {
            Sha384::digest(der).to_vec()
        }
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_512 => {
            Sha512::digest(der).to_vec()
        }
        _ => return None,
    })
}
