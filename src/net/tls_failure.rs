//! Why a TLS connection has failed, in words for an operator.

use std::io;

use rustls::{CertificateError, Error};

/// rustls prints most faults of a peer's certificate as the names of its own types.
pub fn describe(error: &io::Error) -> String {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    let Some(Error::InvalidCertificate(fault)) = cause else { return error.to_string() };
    let words = match fault {
        CertificateError::BadEncoding => "it is not valid X.509",
        CertificateError::UnknownIssuer => "no trusted authority has signed it",
        CertificateError::BadSignature => "its signature is wrong",
        CertificateError::UnsupportedSignatureAlgorithmContext { .. }
        | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "it is signed with an algorithm that is not supported, such as SHA-1"
        }
        // These are webpki's errors, whose type rustls does not export.
        CertificateError::Other(other) => match &other.to_string()[..] {
            "UnsupportedCertVersion" => "it is not X.509 version 3",
            "CaUsedAsEndEntity" => "it is an authority's, with CA:TRUE",
            "EndEntityUsedAsCa" => "its issuer is not an authority",
            "UnsupportedCriticalExtension" => "it has an unknown critical extension",
            name => return format!("invalid peer certificate: it breaks a rule of X.509 ({name})"),
        },
        // The others, for names, dates and purposes, are sentences already.
        _ => return error.to_string(),
    };
    format!("invalid peer certificate: {words}")
}
