//! Where the database is and how to log in. No error or text that leaves here has the password.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::tls::{Mode, Tls};

const DEFAULT_NAME: &str = "lookaside";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Mysql,
    Postgres,
}

#[derive(Clone, PartialEq)]
pub struct Database {
    pub family: Family,
    pub host: String,
    pub port: u16,
    pub socket: Option<PathBuf>,
    pub user: String,
    pub password: Option<Vec<u8>>,
    pub name: String,
    pub tls: Tls,
    pub slot: String,
    pub publication: String,
    pub server_id: Option<u32>,
}

impl FromStr for Database {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const SHAPE: &str = "it must be mysql://USER@HOST/NAME or postgres://USER@HOST/NAME, \
            with any of @ : / ? # in a password percent-encoded";
        // With a stray @, what looks like a host or a parameter may be a piece of the password.
        let is_clear =
            |url: &Url| url.fragment().is_none() && !url[url::Position::BeforePath..].contains('@');
        let url = Url::parse(text).ok().filter(is_clear).ok_or(SHAPE)?;
        let (family, default_port) = match url.scheme() {
            "mysql" | "mariadb" => (Family::Mysql, 3306),
            "postgres" | "postgresql" => (Family::Postgres, 5432),
            _ => return Err(SHAPE.into()),
        };
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut database = Self {
            family,
            host: match url.host().filter(|_| !url.username().is_empty()).ok_or(SHAPE)? {
                Host::Ipv6(address) => address.to_string(),
                host => host.to_string(),
            },
            port: url.port().unwrap_or(default_port),
            socket: None,
            user: decode(url.username()),
            password: url.password().map(|password| percent_decode_str(password).collect()),
            name: decode(url.path().trim_start_matches('/')),
            tls: Tls::default(),
            slot: DEFAULT_NAME.into(),
            publication: DEFAULT_NAME.into(),
            server_id: None,
        };
        url.query_pairs().try_for_each(|(name, value)| database.set(&name, value.into()))?;
        Ok(database)
    }
}

impl Database {
    fn set(&mut self, name: &str, value: String) -> Result<(), String> {
        let is_slot_name =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
        // A daemon leaves its directory.
        let path = || std::path::absolute(&value).ok();
        match (name, self.family) {
            ("socket", _) => self.socket = path(),
            ("sslmode", _) => self.tls.mode = value.parse::<Mode>()?,
            ("sslrootcert", _) => self.tls.roots = path(),
            ("sslcert", _) => self.tls.certificate = path(),
            ("sslkey", _) => self.tls.key = path(),
            ("publication", Family::Postgres) => self.publication = value,
            ("slot", Family::Postgres)
                if (1..64).contains(&value.len()) && value.bytes().all(is_slot_name) =>
            {
                self.slot = value;
            }
            ("slot", Family::Postgres) => {
                return Err("a slot's name has up to 63 of a-z, 0-9 and _".into());
            }
            ("server_id", Family::Mysql) => {
                self.server_id = Some(
                    value
                        .parse()
                        .ok()
                        .filter(|&id| id > 0)
                        .ok_or("server_id must be a positive number")?,
                );
            }
            _ => return Err(format!("{name:?} is not a parameter for this kind of database")),
        }
        Ok(())
    }
}

impl Display for Database {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port, user, name, .. } = self;
        let scheme = if self.family == Family::Mysql { "mysql" } else { "postgres" };
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        write!(out, "{scheme}://{}@{host}:{port}/{}", user.escape_debug(), name.escape_debug())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_never_shown_however_it_is_written() {
        for password in [
            "secret",
            "se%40cret",
            "s@secret",
            "1/secret",
            "1?secret",
            "1#secret",
            "a:secret",
            "secret%",
        ] {
            let text = format!("mysql://me:{password}@db/app");
            let shown = text
                .parse::<Database>()
                .map_or_else(|error| error, |database| database.to_string());
            assert!(!shown.contains("cret"), "{shown}");
        }
    }
}
