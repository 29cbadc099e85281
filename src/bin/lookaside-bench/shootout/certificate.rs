//! A throwaway certificate for the loads in TLS.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// rustls refuses an authority's certificate as a server's, and that is openssl's default kind.
const REQUEST: &str = "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
    -nodes -subj /CN=shootout -addext subjectAltName=IP:127.0.0.1 -keyout - -out -";

/// One PEM file with a self-signed certificate for 127.0.0.1, and its key. Removed when dropped.
pub struct Certificate(NamedTempFile);

impl Certificate {
    pub fn new() -> Result<Self> {
        let output = Command::new("openssl").args(REQUEST.split(' ')).output();
        let output = output.context("cannot run openssl, which the loads in TLS need")?;
        ensure!(output.status.success(), "openssl: {}", String::from_utf8_lossy(&output.stderr));
        let file = NamedTempFile::new()?;
        fs::write(&file, output.stdout)?;
        // The servers may read it as `nobody`.
        fs::set_permissions(&file, Permissions::from_mode(0o644))?;
        Ok(Self(file))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}
