//! The files that a topology's macros import.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use md5::{Digest, Md5};

use super::fingerprint::Fingerprints;
use crate::base::text_file;
use crate::topology::MacroHost;

/// Reads files for one expansion, and remembers which.
pub struct Importer<'a> {
    /// The directory of the main file.
    directory: &'a Path,
    /// Where the process started, which a path after `file:` is relative to.
    working_directory: &'a Path,
    local_ips: Option<Vec<IpAddr>>,
    fingerprints: &'a mut Fingerprints,
    pub md5_digests: BTreeMap<String, String>,
}

impl<'a> Importer<'a> {
    pub fn new(
        directory: &'a Path,
        working_directory: &'a Path,
        fingerprints: &'a mut Fingerprints,
    ) -> Self {
        let md5_digests = BTreeMap::new();
        Self { directory, working_directory, local_ips: None, fingerprints, md5_digests }
    }
}

impl MacroHost for Importer<'_> {
    fn import(&mut self, path: &str) -> Result<String, String> {
        let path = match path.strip_prefix("file:") {
            Some(path) => self.working_directory.join(path),
            None => self.directory.join(path),
        };
        let name = path.to_string_lossy().into_owned();
        self.fingerprints.add(&path);
        // Opening a pipe could block for ever.
        if path.exists() && !path.is_file() {
            return Err(format!("{name:?} is not a regular file"));
        }
        let failed = |error| format!("{name:?}: {error}");
        let bytes = text_file::read_bytes(&path).map_err(failed)?;
        let text = text_file::decode(&bytes).map_err(failed)?;
        self.md5_digests.insert(name, hex::encode(Md5::digest(&bytes)));
        Ok(text.into())
    }

    fn is_local_ip(&mut self, ip: IpAddr) -> Result<bool, String> {
        let known = self.local_ips.take().map_or_else(local_ips, Ok)?;
        Ok(self.local_ips.insert(known).contains(&ip.to_canonical()))
    }
}

#[cfg(feature = "server")]
fn local_ips() -> Result<Vec<IpAddr>, String> {
    let interfaces = nix::ifaddrs::getifaddrs()
        .map_err(|error| format!("this host's addresses cannot be listed: {error}"))?;
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
        v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
    };
    Ok(interfaces.filter_map(|interface| ip(interface.address?)).collect())
}

#[cfg(not(feature = "server"))]
fn local_ips() -> Result<Vec<IpAddr>, String> {
    Err("only the server can list this host's addresses".into())
}
