//! The syntax of a database's URL. The `url` crate refuses a list of hosts, and a user with no
//! host.

use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;

use super::config::Family;

const SHAPE: &str = "it must be mysql://USER@HOST/NAME or postgres://USER@HOST/NAME, \
    with any of @ : / ? # & in a password percent-encoded";
const MYSQL_SCHEMES: &str = "mysql mariadb mysql2 mysqlgis mysql-connector trilogy";
const POSTGRES_SCHEMES: &str = "postgres postgresql postgis pgsql psql";
/// What SQLAlchemy puts after a `+`. Other suffixes, such as `srv`, change how the server is
/// reached.
const DRIVERS: &str = "aiomysql asyncmy asyncpg cymysql mariadbconnector mysqlconnector mysqldb \
    pg8000 psycopg psycopg2 psycopg2cffi psycopg_async pymysql";
const PASSWORD_KEYS: [&str; 3] = ["password", "passwd", "pwd"];
const USER_KEYS: [&str; 2] = ["user", "username"];

/// The parts of a database URL. Each is decoded, and is empty if it is missing.
pub struct Url {
    pub family: Family,
    /// In lower case, with its `jdbc:`.
    pub scheme: String,
    pub user: String,
    pub password: Option<Vec<u8>>,
    pub hosts: Vec<(String, Option<u16>)>,
    pub name: String,
    /// Without the user and the password.
    pub parameters: Vec<Parameter>,
}

/// One `name=value` of a URL's query.
pub struct Parameter {
    /// The name in lower case and without `-` or `_`, since each driver spells it in its own way.
    pub key: String,
    /// The name as written, unless it could be a piece of the password.
    pub label: String,
    pub value: String,
}

impl Url {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim().replace(['\t', '\r', '\n'], "");
        let (scheme, rest) = text.split_once("://").ok_or(SHAPE)?;
        let scheme = scheme.to_ascii_lowercase();
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        if text.contains('#') || has_password(user) || may_have_password(path) {
            return Err(SHAPE.into());
        }
        // Go's driver writes tcp(HOST:PORT).
        let hosts =
            hosts.strip_prefix("tcp(").and_then(|rest| rest.strip_suffix(')')).unwrap_or(hosts);
        let mut url = Self {
            family: family(&scheme).ok_or(SHAPE)?,
            scheme,
            user: decode(user),
            password: (!password.is_empty()).then(|| percent_decode_str(password).collect()),
            hosts: hosts.split(',').map(written_host).collect::<Option<_>>().ok_or(SHAPE)?,
            name: decode(path.trim_start_matches('/')),
            parameters: Vec::new(),
        };
        url.read_query(query)?;
        Ok(url)
    }

    pub fn is_jdbc(&self) -> bool {
        self.scheme.starts_with("jdbc:")
    }

    fn read_query(&mut self, query: &str) -> Result<(), String> {
        let decode_form = |text: &str| decode(&text.replace('+', " "));
        let mut follows_password = false;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = decode_form(name);
            let key = name.to_ascii_lowercase().replace(['-', '_'], "");
            if PASSWORD_KEYS.contains(&&*key) {
                // For libpq a + is itself.
                let value = if self.is_jdbc() { &value.replace('+', " ") } else { value };
                self.password = Some(percent_decode_str(value).collect());
                follows_password = true;
            } else if USER_KEYS.contains(&&*key) && !has_password(value) {
                self.user = decode_form(value);
            } else if may_have_password(value) || !name.bytes().all(is_in_name) {
                return Err(SHAPE.into());
            } else {
                let label = if follows_password {
                    "a parameter after the password (put that last to have it named)".into()
                } else {
                    format!("{name:?}")
                };
                self.parameters.push(Parameter { key, label, value: decode_form(value) });
            }
        }
        Ok(())
    }
}

fn family(scheme: &str) -> Option<Family> {
    let scheme = scheme.strip_prefix("jdbc:").unwrap_or(scheme);
    let scheme = match scheme.split_once('+') {
        Some((scheme, driver)) if is_among(driver, DRIVERS) => scheme,
        _ => scheme,
    };
    [(MYSQL_SCHEMES, Family::Mysql), (POSTGRES_SCHEMES, Family::Postgres)]
        .into_iter()
        .find_map(|(schemes, family)| is_among(scheme, schemes).then_some(family))
}

fn written_host(text: &str) -> Option<(String, Option<u16>)> {
    let (name, port) = split_port(text)?;
    Some((host_name(&decode(name)).filter(|_| !has_password(name))?, port))
}

/// One host of a `host` parameter, which is already decoded.
pub fn listed_host(text: &str) -> Option<(String, Option<u16>)> {
    // Cloud SQL's directories have colons in their names.
    if text.starts_with('/') || text.parse::<Ipv6Addr>().is_ok() {
        return Some((text.into(), None));
    }
    let (name, port) = split_port(text)?;
    Some((host_name(name)?, port))
}

fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    Some(match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        None => (text, None),
        Some((name, "")) => (name, None),
        Some((name, port)) => (name, Some(port.parse().ok()?)),
    })
}

fn host_name(text: &str) -> Option<String> {
    if let Some(address) = text.strip_prefix('[') {
        return Some(address.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?.to_string());
    }
    (text.starts_with('/') || text.bytes().all(is_in_name)).then(|| text.into())
}

/// With a stray `@`, what looks like a name or a parameter may be a piece of the password.
fn may_have_password(text: &str) -> bool {
    text.contains('@') || has_password(text)
}

/// As after a wrong separator: `app;password=secret`.
fn has_password(text: &str) -> bool {
    let text = decode(text).to_ascii_lowercase();
    PASSWORD_KEYS.iter().any(|key| text.contains(&format!("{key}=")))
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)
}

pub fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}
