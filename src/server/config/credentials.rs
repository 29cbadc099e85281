//! The flags for logins and TLS toward servers.

use std::path::PathBuf;

use clap::Args;

use super::values::absolute;

/// What a router or `top` shows to servers, and whom it trusts. The `pem` names are mcrouter's.
#[derive(Clone, Args)]
pub struct CredentialOptions {
    /// Log in to the servers that ask, as the first USER:PASSWORD of this file
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    pub login_file: Option<PathBuf>,

    /// The authorities to trust for servers' certificates [default: the system's]
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    pub pem_ca_path: Option<PathBuf>,

    /// The certificate to show to servers
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    pub pem_cert_path: Option<PathBuf>,

    /// Its key [default: the one in that file]
    #[arg(long, value_name = "FILE", value_parser = absolute, requires = "pem_cert_path")]
    pub pem_key_path: Option<PathBuf>,
}

impl CredentialOptions {
    pub fn is_given(&self) -> bool {
        self.login_file.is_some() || self.pem_ca_path.is_some() || self.pem_cert_path.is_some()
    }
}
