//! The credentials file: `USER:PASSWORD` on each line.

use std::path::{Path, PathBuf};

use parking_lot::RwLock;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::base::text_file;
use crate::protocol::login::Login;

/// Each login is compared with all of them.
const MAX_ACCOUNTS: usize = 1024;

type Fingerprint = [u8; 32];

/// The users who may log in.
pub struct Accounts {
    path: PathBuf,
    fingerprints: RwLock<Vec<Fingerprint>>,
}

impl Accounts {
    pub fn read(path: PathBuf) -> Result<Self, String> {
        let accounts = Self { path, fingerprints: RwLock::default() };
        accounts.reload().map(|()| accounts)
    }

    pub fn reload(&self) -> Result<(), String> {
        let logins = read_logins(&self.path)?;
        *self.fingerprints.write() =
            logins.iter().map(|login| fingerprint(login.user(), login.password())).collect();
        Ok(())
    }

    /// The time that this takes shows nothing of the accounts, not even which users exist.
    pub fn admits(&self, user: &[u8], password: &[u8]) -> bool {
        let (offered, known) = (fingerprint(user, password), self.fingerprints.read());
        known.iter().fold(Choice::from(0), |found, known| found | known.ct_eq(&offered)).into()
    }
}

fn fingerprint(user: &[u8], password: &[u8]) -> Fingerprint {
    Sha256::new_with_prefix(Sha256::digest(user)).chain_update(password).finalize().into()
}

/// There is at least one. No error shows a line, which may be a password.
pub fn read_logins(path: &Path) -> Result<Vec<Login>, String> {
    let text = text_file::read(path).map_err(|error| error.to_string());
    text.and_then(|text| parse(&text)).map_err(|cause| format!("{path:?}: {cause}"))
}

fn parse(text: &str) -> Result<Vec<Login>, String> {
    let parse_line = |line: &str| match line.split_once(':') {
        _ if line.contains(char::is_control) => Err("it has a control character".into()),
        Some((user, password)) => Login::new(user.as_bytes(), password.as_bytes()),
        None => Err("it is not USER:PASSWORD".into()),
    };
    let lines = (1..).zip(text.lines().map(str::trim));
    let logins = lines
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .map(|(number, line)| parse_line(line).map_err(|cause| format!("line {number}: {cause}")))
        .take(MAX_ACCOUNTS + 1)
        .collect::<Result<Vec<_>, _>>()?;
    match logins.len() {
        0 => Err("it has no USER:PASSWORD".into()),
        1..=MAX_ACCOUNTS => Ok(logins),
        _ => Err(format!("it has more than {MAX_ACCOUNTS} accounts")),
    }
}
