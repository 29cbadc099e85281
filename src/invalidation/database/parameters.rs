//! What a URL's parameters mean, in the spellings of the usual drivers.
//!
//! One that affects security, or which server is reached, is honoured or refused, and never
//! ignored. No error shows a value.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use nix::unistd::{User, geteuid};
use postgres_protocol::escape::escape_identifier;

use super::config::Family::{Mysql, Postgres};
use super::config::{ChannelBinding, Database, SessionOptions, SslMode, TargetSessionAttrs};
use super::server::Host;
use super::url::{Parameter, Url, is_among, listed_host};
use crate::net::blocking::IO_TIMEOUT;
use crate::net::tls::Tls;

const DEFAULT_NAME: &str = "lookaside";
/// Parameters that tune an application's driver or pool. The pipeline has its own encoding, time
/// zone and timeouts.
const IGNORED: &str = "allowmultiqueries autocommit autoreconnect binaryprefix cacheprepstmts \
    characterencoding charactersetresults charset checkouttimeout clientencoding collation \
    compress connectioncollation connectionlimit connectiontimezone connmaxage connhealthchecks \
    defaultrowfetchsize encoding fallbackapplicationname idletimeout interpolateparams keepalives \
    keepalivescount keepalivesidle keepalivesinterval loc logintimeout maxconnectionlifetime \
    maxidleconnectionlifetime multistatements parsetime pgbouncer pool poolmaxconns poolminconns \
    poolsize pooltimeout preparedstatementcachesize preparedstatements preparethreshold \
    prepstmtcachesize prepstmtcachesqllimit readtimeout reapingfrequency reconnect \
    rewritebatchedinserts rewritebatchedstatements servertimezone serverversion sockettimeout \
    sslcompression statementcachesize stringtype supa tcpkeepalive tcpusertimeout timeout timezone \
    uselibpqcompat usecompression usejdbccomplianttimezoneshift uselegacydatetimecode \
    useserverprepstmts useunicode writetimeout zerodatetimebehavior";
/// Parameters that are accepted only with a value that asks for what is done anyway.
const FIXED: [(&str, &str); 10] = [
    ("allowpublickeyretrieval", "true"),
    ("gssencmode", "disable prefer"),
    ("loadbalancehosts", "disable false"),
    ("replication", "database"),
    ("sslcertmode", "allow"),
    ("sslmaxprotocolversion", "tlsv1.3"),
    ("sslminprotocolversion", "tlsv1 tlsv1.1 tlsv1.2"),
    ("sslsni", "1"),
    ("enabledtlsprotocols", "tlsv1.2,tlsv1.3"),
    ("tlsversions", "tlsv1.2,tlsv1.3"),
];

/// A `Database`, with the parameters whose meaning depends on others.
struct DatabaseBuilder<'a> {
    url: &'a Url,
    database: Database,
    hosts: Vec<(String, Option<u16>)>,
    ports: Vec<Option<u16>>,
    ssl_mode: Option<SslMode>,
    /// The mode that other parameters suggest, which counts if there is no `sslmode`.
    implied_mode: Option<SslMode>,
    /// The mode that other parameters demand, which counts even against a weaker `sslmode`.
    least_mode: Option<SslMode>,
    /// Whether `ssl=true` goes without verifying the server.
    trusts_any_certificate: bool,
    is_from_prisma: bool,
}

impl FromStr for Database {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, None)
    }
}

impl Database {
    /// All databases of a server share the names of its slots, so the user's `name` for this one
    /// goes into the default slot.
    pub fn parse(text: &str, name: Option<&str>) -> Result<Self, String> {
        let url = Url::parse(text)?;
        let mut builder = DatabaseBuilder::new(&url);
        if let Some(name) = name {
            builder.database.slot = format!("{DEFAULT_NAME}_{name}");
        }
        for parameter @ Parameter { key, label, value } in &url.parameters {
            let is_honoured = builder
                .set_address(key, value)
                .and_then(|is_set| Ok(is_set || builder.set_tls(key, value)?))
                .and_then(|is_set| Ok(is_set || builder.set_session(key, value)?))
                .map_err(|allowed| format!("{label} must be {allowed}"))?;
            if !is_honoured {
                check_ignorable(parameter)?;
            }
        }
        builder.finish()
    }
}

/// Each `set_*` returns whether it knows the key. Its error says what the value must be.
impl<'a> DatabaseBuilder<'a> {
    fn new(url: &'a Url) -> Self {
        let database = Database {
            family: url.family,
            hosts: Vec::new(),
            socket: None,
            connect_timeout: IO_TIMEOUT,
            user: url.user.clone(),
            password: url.password.clone(),
            name: url.name.clone(),
            ssl_mode: SslMode::Prefer,
            tls: Tls::default(),
            session: SessionOptions::default(),
            slot: DEFAULT_NAME.into(),
            publication: DEFAULT_NAME.into(),
            server_id: None,
            current_server: Default::default(),
        };
        Self {
            url,
            database,
            hosts: Vec::new(),
            ports: url.hosts.iter().map(|(_, port)| *port).collect(),
            ssl_mode: None,
            implied_mode: None,
            least_mode: None,
            // Unlike libpq and MySQL's driver, these two verify unless they are told not to.
            trusts_any_certificate: !is_among(&url.scheme, "jdbc:postgresql jdbc:mariadb"),
            is_from_prisma: false,
        }
    }

    fn set_address(&mut self, key: &str, value: &str) -> Result<bool, &'static str> {
        match key {
            // SQLAlchemy repeats the parameter for each host.
            "host" => {
                for host in value.split(',') {
                    self.hosts.push(listed_host(host).ok_or("a name, an address or a full path")?);
                }
            }
            "port" => {
                let port = |text: &str| (!text.is_empty()).then(|| text.parse()).transpose();
                let ports = value.split(',').map(port).collect::<Result<_, _>>();
                self.ports = ports.map_err(|_| "a number up to 65535")?;
            }
            "socket" | "socketpath" | "localsocket" | "unixsock" | "unixsocket" => {
                self.database.socket = path(value);
            }
            "dbname" | "database" => self.database.name = value.into(),
            "connecttimeout" => {
                let count = value.parse::<u32>().map_err(|_| "a whole number")?.into();
                let is_in_ms = self.url.is_jdbc() && self.url.family == Mysql;
                let timeout = if is_in_ms {
                    Duration::from_millis(count)
                } else {
                    Duration::from_secs(count)
                };
                // To the drivers 0 is no limit, but here every wait has an end.
                self.database.connect_timeout = if count == 0 { IO_TIMEOUT } else { timeout };
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn set_tls(&mut self, key: &str, value: &str) -> Result<bool, &'static str> {
        use SslMode::*;
        match (key, &*value.to_ascii_lowercase()) {
            ("sslmode", mode) => self.ssl_mode = Some(ssl_mode(mode)?),
            ("sslrootcert", "system") => {
                self.database.tls.roots = None;
                // Anyone can have a certificate from a public authority, for a name of their own.
                self.demand(VerifyFull);
            }
            ("sslrootcert", _) => self.database.tls.roots = path(value),
            ("sslca" | "serversslcert", _) => {
                self.database.tls.roots = path(value);
                self.imply(VerifyCa);
            }
            ("sslcert", _) => self.database.tls.certificate = path(value),
            ("sslkey", _) => self.database.tls.key = path(value),
            ("tls", "preferred") => self.imply(Prefer),
            ("tls", "skip-verify") => self.demand(Require),
            ("tls", flag) if is_true(flag)? => self.demand(VerifyFull),
            ("ssl", json) if json.starts_with('{') => match &*json.replace(' ', "") {
                r#"{"rejectunauthorized":true}"# => self.demand(VerifyFull),
                r#"{"rejectunauthorized":false}"# => self.demand(Require),
                _ => return Err("true, false, or JSON with only rejectUnauthorized"),
            },
            // With a mode for its value, `ssl` is asyncpg's name for `sslmode`.
            ("ssl", mode) if is_true(mode).is_err() => self.ssl_mode = Some(ssl_mode(mode)?),
            ("ssl" | "usessl", flag) if is_true(flag)? => self.demand(Require),
            ("ssl" | "usessl" | "tls", _) => self.imply(Disable),
            ("requiressl", flag) => self.demand_if(flag, Require)?,
            ("verifyservercertificate" | "sslverifycert", flag) => {
                self.demand_if(flag, VerifyCa)?;
            }
            ("sslverifyidentity" | "sslverifyservercert", flag) => {
                self.demand_if(flag, VerifyFull)?;
            }
            ("sslaccept", accepted) => {
                self.is_from_prisma = true;
                match accepted {
                    "strict" => self.demand(VerifyFull),
                    "accept_invalid_certs" => self.imply(Require),
                    _ => return Err("strict or accept_invalid_certs"),
                }
            }
            ("trustservercertificate", flag) => self.trusts_any_certificate = is_true(flag)?,
            ("sslfactory", "org.postgresql.ssl.nonvalidatingfactory") => {
                self.trusts_any_certificate = true;
            }
            // `direct` only saves a round trip, and every server that has it also negotiates.
            ("sslnegotiation", "direct") => self.demand(Require),
            ("sslnegotiation", "postgres") => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn set_session(&mut self, key: &str, value: &str) -> Result<bool, &'static str> {
        let is_slot_name =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
        let Database { session, slot, publication, server_id, .. } = &mut self.database;
        let text = (!value.is_empty()).then(|| value.to_owned());
        match (key, self.url.family) {
            ("serverid", Mysql) => {
                *server_id = Some(value.parse().ok().filter(|&id| id > 0).ok_or("above 0")?);
            }
            ("publication", Postgres) => *publication = value.into(),
            ("slot", Postgres) => {
                if !(1..64).contains(&value.len()) || !value.bytes().all(is_slot_name) {
                    return Err("up to 63 of a-z, 0-9 and _");
                }
                *slot = value.into();
            }
            // Prisma's `schema` is one name, in which case counts. The other spellings take lists,
            // as in SQL.
            ("schema", Postgres) => session.search_path = text.as_deref().map(escape_identifier),
            ("currentschema" | "searchpath" | "schemasearchpath", Postgres) => {
                session.search_path = text;
            }
            ("applicationname", _) => session.application_name = text,
            ("options", Postgres) => session.options = value.into(),
            ("targetsessionattrs" | "targetservertype", Postgres) => {
                session.target = target(value)?;
            }
            ("channelbinding", Postgres) => {
                session.channel_binding = match value {
                    "disable" => ChannelBinding::Disable,
                    "prefer" => ChannelBinding::Prefer,
                    "require" => ChannelBinding::Require,
                    _ => return Err("disable, prefer or require"),
                };
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn imply(&mut self, mode: SslMode) {
        self.implied_mode = self.implied_mode.max(Some(mode));
    }

    fn demand(&mut self, mode: SslMode) {
        self.least_mode = self.least_mode.max(Some(mode));
    }

    fn demand_if(&mut self, flag: &str, mode: SslMode) -> Result<(), &'static str> {
        if is_true(flag)? {
            self.demand(mode);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Database, String> {
        self.database.ssl_mode = self.resolve_ssl_mode()?;
        self.database.hosts = self.resolve_hosts()?;
        let Database { hosts, socket, user, tls, .. } = &mut self.database;
        // Prisma's `sslcert` is the authority's certificate, and not the client's.
        if self.is_from_prisma && tls.key.is_none() && tls.roots.is_none() {
            tls.roots = tls.certificate.take();
        }
        if user.is_empty() {
            // A server knows who is at the other end of a unix socket.
            let is_local = socket.is_some() || hosts.iter().all(Host::is_path);
            let own = is_local.then(|| User::from_uid(geteuid()).ok()?).flatten();
            *user = own.ok_or("it names no user: put USER@ before the host")?.name;
        }
        Ok(self.database)
    }

    fn resolve_ssl_mode(&mut self) -> Result<SslMode, &'static str> {
        if !self.trusts_any_certificate && self.least_mode.is_some() {
            self.imply(SslMode::VerifyFull);
        }
        match (self.ssl_mode.or(self.implied_mode).unwrap_or(SslMode::Prefer), self.least_mode) {
            (SslMode::Disable, Some(_)) => Err("one parameter turns TLS off, and another needs it"),
            (mode, least) => Ok(least.map_or(mode, |least| mode.max(least))),
        }
    }

    fn resolve_hosts(&self) -> Result<Vec<Host>, &'static str> {
        let hosts = if self.hosts.is_empty() { &self.url.hosts } else { &self.hosts };
        let has_socket = self.database.socket.is_some();
        if has_socket && hosts.len() > 1 {
            return Err("a socket goes with only one host");
        }
        if self.ports.len() > 1 && self.ports.len() != hosts.len() {
            return Err("there must be one port, or one for each host");
        }
        let default_port = if self.url.family == Mysql { 3306 } else { 5432 };
        let mut resolved = Vec::new();
        for ((name, own_port), port) in hosts.iter().zip(self.ports.iter().cycle()) {
            let name = match &name[..] {
                "" if has_socket => "localhost",
                "" => return Err("it names no host: for a unix socket, add ?host=PATH"),
                name => name,
            };
            // The ports before the path are already in `ports`, unless `?port=` has replaced them.
            let port = own_port.filter(|_| !self.hosts.is_empty()).or(*port);
            resolved.push(Host { name: name.into(), port: port.unwrap_or(default_port) });
        }
        Ok(resolved)
    }
}

fn check_ignorable(Parameter { key, label, value }: &Parameter) -> Result<(), String> {
    match FIXED.iter().find(|(fixed, _)| fixed == key) {
        Some((_, allowed)) if is_among(&value.to_ascii_lowercase(), allowed) => Ok(()),
        Some((_, allowed)) => Err(format!("{label} must be {}", allowed.replace(' ', " or "))),
        None if is_among(key, IGNORED) => Ok(()),
        None => Err(format!("{label} is not supported for this kind of database")),
    }
}

fn ssl_mode(text: &str) -> Result<SslMode, &'static str> {
    Ok(match &*text.replace('_', "-") {
        "disable" | "disabled" => SslMode::Disable,
        // `allow` takes a connection of either kind too, and only tries them in the other order.
        "allow" | "prefer" | "preferred" => SslMode::Prefer,
        "require" | "required" | "no-verify" | "trust" => SslMode::Require,
        "verify-ca" => SslMode::VerifyCa,
        "verify-full" | "verify-identity" => SslMode::VerifyFull,
        _ => return Err("disable, allow, prefer, require, verify-ca or verify-full"),
    })
}

fn target(text: &str) -> Result<TargetSessionAttrs, &'static str> {
    Ok(match text {
        "any" => TargetSessionAttrs::Any,
        "read-write" => TargetSessionAttrs::ReadWrite,
        "read-only" => TargetSessionAttrs::ReadOnly,
        "primary" | "master" => TargetSessionAttrs::Primary,
        "standby" | "secondary" | "slave" => TargetSessionAttrs::Standby,
        "prefer-standby" | "preferSecondary" | "preferSlave" => TargetSessionAttrs::PreferStandby,
        _ => return Err("any, read-write, read-only, primary, standby or prefer-standby"),
    })
}

fn is_true(flag: &str) -> Result<bool, &'static str> {
    match flag {
        // JDBC takes a name with no value for true.
        "true" | "1" | "yes" | "on" | "" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("true or false"),
    }
}

/// A daemon leaves its directory, so the path is made absolute.
fn path(text: &str) -> Option<PathBuf> {
    std::path::absolute(text).ok()
}
