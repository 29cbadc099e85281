//! memcached's and mcrouter's flags for logins and TLS, and what they come to.

use std::env;
use std::net::SocketAddr;
use std::path::{self, PathBuf};

use clap::Args;

use super::credentials::CredentialOptions;
use super::extended::ExtendedOption;
use super::values::{Port, Ports, absolute};

/// memcached reads its SASL accounts from the file that this names.
const SASL_FILE_VARIABLE: &str = "MEMCACHED_SASL_PWDB";

/// The flags for clients' logins and TLS.
#[derive(Args)]
pub struct SecurityOptions {
    /// Require a login, from this file of USER:PASSWORD lines; SIGHUP reads it again
    #[arg(short = 'Y', long, value_name = "FILE", value_parser = absolute)]
    auth_file: Option<PathBuf>,

    /// Also take logins by SASL PLAIN in the binary protocol
    #[arg(short = 'S', long)]
    enable_sasl: bool,

    /// Serve by TLS, with -o ssl_chain_cert=FILE,ssl_key=FILE; SIGHUP reads them again
    #[arg(short = 'Z', long)]
    enable_ssl: bool,

    /// In place of -Z: serve by TLS on these ports, and in the clear only on those of -p
    #[arg(long, value_name = "PORTS", allow_negative_numbers = true, conflicts_with_all = ["enable_ssl", "unix_socket"])]
    ssl_port: Option<Ports>,

    /// The certificate for --ssl-port [default: --pem-cert-path]
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    server_pem_cert_path: Option<PathBuf>,

    /// Its key [default: the one in that file]
    #[arg(long, value_name = "FILE", value_parser = absolute, requires = "server_pem_cert_path")]
    server_pem_key_path: Option<PathBuf>,

    /// The authorities that sign the certificates of its clients [default: --pem-ca-path]
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    server_pem_ca_path: Option<PathBuf>,

    /// Refuse those of its clients that have no certificate
    #[arg(long, requires = "ssl_port")]
    ssl_require_peer_certs: bool,
}

/// Those flags and the `-o ssl_*` options, checked.
pub struct SecuritySettings {
    pub accounts_file: Option<PathBuf>,
    pub allows_sasl: bool,
    pub tls: Option<TlsSettings>,
    /// Of `--ssl-port`. If there are any, the other listeners are plain.
    pub tls_ports: Vec<Port>,
}

/// How clients are served by TLS.
#[derive(Clone, Default)]
pub struct TlsSettings {
    pub chain: PathBuf,
    /// That of the chain, unless it was given.
    pub key: PathBuf,
    pub key_is_der: bool,
    /// Of the authorities that sign clients' certificates.
    pub roots: Option<PathBuf>,
    /// For a listener with no prefix.
    pub transport: Transport,
    pub needs_tls13: bool,
    pub ciphers: Option<String>,
    pub resumes_sessions: bool,
}

/// Whether a listener speaks TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    #[default]
    Plain,
    Tls(ClientCheck),
}

/// Whether a client must show a certificate. The numbers are those of `ssl_verify_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientCheck {
    None = 0,
    IfOffered = 1,
    Required = 2,
}

impl SecurityOptions {
    pub fn settings(
        &self,
        extended: &[ExtendedOption],
        credentials: &CredentialOptions,
    ) -> Result<SecuritySettings, String> {
        let of_sasl = env::var(SASL_FILE_VARIABLE).ok().filter(|_| self.enable_sasl);
        let accounts_file = self.auth_file.clone().or_else(|| path::absolute(of_sasl?).ok());
        if self.enable_sasl && accounts_file.is_none() {
            return Err(format!("-S needs a file of accounts: give -Y or {SASL_FILE_VARIABLE}"));
        }
        let mut tls =
            TlsSettings { transport: Transport::Tls(ClientCheck::None), ..TlsSettings::default() };
        for option in extended {
            let ExtendedOption::Tls { name, value } = option else { continue };
            let outcome = if self.enable_ssl { tls.set(name, value) } else { Err("it needs -Z") };
            outcome.map_err(|cause| format!("-o {name}: {cause}"))?;
        }
        if self.enable_ssl && tls.chain.as_os_str().is_empty() {
            return Err("-Z needs -o ssl_chain_cert=FILE".into());
        }
        if tls.key.as_os_str().is_empty() {
            tls.key.clone_from(&tls.chain);
        }
        let tls_ports = self.ssl_port.clone().unwrap_or_default().0;
        if self.ssl_require_peer_certs && tls_ports.is_empty() {
            return Err("--ssl-require-peer-certs needs an --ssl-port other than 0".into());
        }
        let tls = if tls_ports.is_empty() {
            self.enable_ssl.then_some(tls)
        } else {
            Some(self.for_ssl_port(credentials)?)
        };
        Ok(SecuritySettings { accounts_file, allows_sasl: self.enable_sasl, tls, tls_ports })
    }

    /// mcrouter's older releases have only the `--pem-*` flags, for both directions.
    fn for_ssl_port(&self, credentials: &CredentialOptions) -> Result<TlsSettings, &'static str> {
        let (chain, key) = match (&self.server_pem_cert_path, &credentials.pem_cert_path) {
            (Some(chain), _) => (chain, &self.server_pem_key_path),
            (None, Some(chain)) => (chain, &credentials.pem_key_path),
            (None, None) => return Err("--ssl-port needs --server-pem-cert-path"),
        };
        let roots = self.server_pem_ca_path.clone().or(credentials.pem_ca_path.clone());
        let check = match (self.ssl_require_peer_certs, &roots) {
            (true, None) => return Err("--ssl-require-peer-certs needs --server-pem-ca-path"),
            (true, Some(_)) => ClientCheck::Required,
            (false, Some(_)) => ClientCheck::IfOffered,
            (false, None) => ClientCheck::None,
        };
        Ok(TlsSettings {
            chain: chain.clone(),
            key: key.as_ref().unwrap_or(chain).clone(),
            roots,
            transport: Transport::Tls(check),
            ..TlsSettings::default()
        })
    }
}

impl SecuritySettings {
    /// For a listener with this prefix, or with none.
    pub fn transport(&self, asked: Option<Transport>) -> Result<Transport, &'static str> {
        let usual = self.tls.as_ref().filter(|_| self.tls_ports.is_empty());
        let transport = asked.or(usual.map(|tls| tls.transport)).unwrap_or_default();
        match (transport, &self.tls) {
            (Transport::Tls(_), None) => Err("its prefix needs -Z"),
            (Transport::Tls(check), Some(TlsSettings { roots: None, .. }))
                if check != ClientCheck::None =>
            {
                Err("checking clients' certificates needs -o ssl_ca_cert=FILE")
            }
            _ => Ok(transport),
        }
    }

    /// Whoever names the authorities of clients may well believe that strangers are kept out.
    pub fn warn_of_unused_roots(&self, listeners: &[(SocketAddr, Transport)]) {
        let checks_clients = listeners.iter().any(|(_, transport)| {
            matches!(transport, Transport::Tls(ClientCheck::IfOffered | ClientCheck::Required))
        });
        if !checks_clients && self.tls.as_ref().is_some_and(|tls| tls.roots.is_some()) {
            tracing::warn!("-o ssl_ca_cert keeps no client out without -o ssl_verify_mode=2");
        }
    }
}

impl TlsSettings {
    fn set(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        let file = || absolute(value).or(Err("it needs a file"));
        match (name, value) {
            ("ssl_chain_cert", _) => self.chain = file()?,
            ("ssl_key", _) => self.key = file()?,
            ("ssl_ca_cert", _) => self.roots = Some(file()?),
            ("ssl_keyformat", "1" | "2") => self.key_is_der = value == "2",
            ("ssl_keyformat", _) => return Err("it must be 1 for PEM or 2 for DER"),
            ("ssl_verify_mode", "0") => self.transport = Transport::Tls(ClientCheck::None),
            ("ssl_verify_mode", "1") => self.transport = Transport::Tls(ClientCheck::IfOffered),
            // 3 differs only in a renegotiation, and there is none.
            ("ssl_verify_mode", "2" | "3") => {
                self.transport = Transport::Tls(ClientCheck::Required)
            }
            ("ssl_min_version", "0" | "1" | "2" | "3") => self.needs_tls13 = value == "3",
            ("ssl_verify_mode" | "ssl_min_version", _) => return Err("it must be from 0 to 3"),
            ("ssl_ciphers", _) => self.ciphers = Some(value.into()),
            ("ssl_session_cache", _) => self.resumes_sessions = true,
            _ => return Err("there is no such option"),
        }
        Ok(())
    }
}
