//! The start of a session: TLS, the settings, authentication, and whether the server will do.

use std::collections::HashMap;
use std::io;

use bytes::Buf;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::frontend;

use super::messages::Connection;
use crate::invalidation::database::{
    ChannelBinding, Database, TargetSessionAttrs, behind_pooler, end_point_hash, too_old,
    version_numbers,
};
use crate::invalidation::error::FollowError;
use crate::net::blocking::IO_TIMEOUT;

const OLDEST_VERSION: &str = "14";
/// Session settings that make values read the same whatever the role's settings and the URL's
/// `options`.
const SETTINGS: [(&str, &str); 8] = [
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "1"),
    // Compiling a query of the catalog takes longer than running it.
    ("jit", "off"),
    // This timeout ends the wait on a stream that has been cut off.
    ("wal_sender_timeout", "60s"),
];
/// The error codes of a wrong user, password or database, a missing privilege, or wrong `options`.
const CANNOT_LOG_IN: [&str; 6] = ["28000", "28P01", "3D000", "42501", "22023", SYNTAX_ERROR];
/// The error codes of a setting that is unknown, or that a session cannot change.
const CANNOT_SET: [&str; 2] = ["42704", "55P02"];
const SYNTAX_ERROR: &str = "42601";
const AUTHENTICATION_OK: u32 = 0;
const CLEARTEXT_PASSWORD: u32 = 3;
const MD5_PASSWORD: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// The settings that the server reports unasked.
type Reported = HashMap<String, String>;

fn open_for_target(
    database: &Database,
    target: TargetSessionAttrs,
    is_for_replication: bool,
) -> Result<Connection, FollowError> {
    match open_with(database, target, &parameters(database, is_for_replication)) {
        Err(FollowError::Unfit(problems)) if is_about_fixed_setting(&problems) => {
            // Before version 12 a server refuses these settings, and does not get to say its
            // version.
            open_with(database, TargetSessionAttrs::Any, &[])?;
            Err(FollowError::Unfit(problems))
        }
        Ok(mut stream) if is_for_replication => match stream.query("IDENTIFY_SYSTEM") {
            // Some poolers drop the request for replication, and give an ordinary session.
            Err(error) if error.code() == SYNTAX_ERROR => {
                Err(behind_pooler("a connection pooler, which does not pass replication"))
            }
            outcome => outcome.map(|_| stream),
        },
        outcome => outcome,
    }
}

fn is_about_fixed_setting(problems: &[String]) -> bool {
    SETTINGS.iter().any(|(name, _)| problems.concat().contains(&format!("\"{name}\"")))
}

fn open_with(
    database: &Database,
    target: TargetSessionAttrs,
    parameters: &[(&str, String)],
) -> Result<Connection, FollowError> {
    database.connect_and_log_in(|transport, server| {
        let mut connection = Connection { transport, server, timeout: database.connect_timeout };
        let reported = connection.log_in(database, parameters).map_err(explain)?;
        check_server(&reported, target)?;
        Ok(Connection { timeout: IO_TIMEOUT, ..connection })
    })
}

fn parameters(database: &Database, is_for_replication: bool) -> Vec<(&'static str, String)> {
    let session = &database.session;
    let mut settings = Vec::from(SETTINGS);
    settings.extend(session.search_path.as_deref().map(|path| ("search_path", path)));
    // No query may keep the visibility barrier waiting behind a lock.
    settings.extend((!is_for_replication).then_some(("lock_timeout", "50ms")));
    // A parameter overrides `options`. Neon's proxy drops most parameters, so each setting is
    // also at the end of `options`, where the last one counts.
    let mut options = session.options.clone();
    for (name, value) in &settings {
        options += &format!(" -c {name}={}", value.replace('\\', r"\\").replace(' ', r"\ "));
    }
    settings.extend(is_for_replication.then_some(("replication", "database")));
    settings.push(("application_name", session.application_name.as_deref().unwrap_or("lookaside")));
    settings.push(("options", options.trim_start()));
    settings.into_iter().map(|(name, value)| (name, value.into())).collect()
}

/// Tells the refusals that someone has to act on from those that may pass.
fn explain(error: FollowError) -> FollowError {
    let FollowError::Refused { code, message } = &error else { return error };
    if message.to_lowercase().contains("unsupported startup parameter") {
        behind_pooler(&format!("a connection pooler such as PgBouncer ({message})"))
    } else if message.contains("RDS Proxy") && message.contains("not supported") {
        behind_pooler("RDS Proxy")
    } else if CANNOT_LOG_IN.contains(&&code[..]) || CANNOT_SET.contains(&&code[..]) {
        FollowError::unfit(error.to_string())
    } else {
        error
    }
}

fn check_server(reported: &Reported, target: TargetSessionAttrs) -> Result<(), FollowError> {
    let value = |name: &str| reported.get(name).map_or("", String::as_str);
    let version = value("server_version").split(' ').next().unwrap_or_default();
    let numbers = version_numbers(version);
    if !numbers.is_empty() && numbers < version_numbers(OLDEST_VERSION) {
        return Err(too_old("PostgreSQL", version, OLDEST_VERSION));
    }
    let is_standby = value("in_hot_standby") == "on";
    let is_read_only = is_standby || value("default_transaction_read_only") == "on";
    let misfit = match target {
        TargetSessionAttrs::ReadWrite if is_read_only => "read-only",
        TargetSessionAttrs::ReadOnly if !is_read_only => "writable",
        TargetSessionAttrs::Primary if is_standby => "a standby",
        TargetSessionAttrs::Standby if !is_standby => "a primary",
        _ => return Ok(()),
    };
    // A failover may change that, so it is worth trying again.
    Err(io::Error::other(format!("it is {misfit}, which target_session_attrs rules out")).into())
}

fn cannot_bind(cause: &str) -> FollowError {
    FollowError::unfit(format!("channel_binding is require, but {cause}"))
}

impl Connection {
    pub fn open(database: &Database, is_for_replication: bool) -> Result<Self, FollowError> {
        let open = |target| open_for_target(database, target, is_for_replication);
        match database.session.target {
            TargetSessionAttrs::PreferStandby => match open(TargetSessionAttrs::Standby) {
                outcome @ (Ok(_) | Err(FollowError::Unfit(_))) => outcome,
                Err(_) => open(TargetSessionAttrs::Any),
            },
            target => open(target),
        }
    }

    fn log_in(
        &mut self,
        database: &Database,
        parameters: &[(&str, String)],
    ) -> Result<Reported, FollowError> {
        if database.wants_tls(&self.server, true)? {
            self.send(|out| {
                frontend::ssl_request(out);
                Ok(())
            })?;
            self.transport.await_input(self.timeout)?;
            let is_offered = self.transport.input.try_get_u8()? == b'S';
            if database.wants_tls(&self.server, is_offered)? {
                database.start_tls(&self.server, &mut self.transport)?;
            }
        }
        let login = [("user", &database.user[..]), ("database", &database.name)];
        let parameters = parameters.iter().map(|(name, value)| (*name, &value[..]));
        self.send(|out| frontend::startup_message(login.into_iter().chain(parameters), out))?;
        self.authenticate(database)?;
        let mut reported = Reported::new();
        loop {
            match self.receive()? {
                (b'Z', _) => return Ok(reported),
                (b'S', body) => {
                    let text = String::from_utf8_lossy(&body);
                    let pair = text.trim_end_matches('\0').split_once('\0');
                    reported.extend(pair.map(|(name, value)| (name.into(), value.into())));
                }
                _ => {}
            }
        }
    }

    fn authenticate(&mut self, database: &Database) -> Result<(), FollowError> {
        let password = database.password.as_deref().unwrap_or_default();
        let binding = database.session.channel_binding;
        let (mut scram, mut must_bind) = (None, binding == ChannelBinding::Require);
        loop {
            let (b'R', mut body) = self.receive()? else { continue };
            match (body.try_get_u32()?, &mut scram) {
                (AUTHENTICATION_OK | CLEARTEXT_PASSWORD | MD5_PASSWORD, None) if must_bind => {
                    return Err(cannot_bind("the server does not ask for scram-sha-256"));
                }
                (AUTHENTICATION_OK, None) => return Ok(()),
                (CLEARTEXT_PASSWORD, None) if binding != ChannelBinding::Require => {
                    self.send(|out| frontend::password_message(password, out))?;
                }
                (MD5_PASSWORD, None) if binding != ChannelBinding::Require => {
                    let salt = body.try_get_u32()?.to_be_bytes();
                    let hash = md5_hash(database.user.as_bytes(), password, salt);
                    self.send(|out| frontend::password_message(hash.as_bytes(), out))?;
                }
                (SASL, none @ None) => {
                    let (mechanism, channel) = self.choose_mechanism(&body, binding)?;
                    let first = none.insert(ScramSha256::new(password, channel)).message();
                    self.send(|out| frontend::sasl_initial_response(mechanism, first, out))?;
                }
                (SASL_CONTINUE, Some(scram)) => {
                    scram.update(&body)?;
                    self.send(|out| frontend::sasl_response(scram.message(), out))?;
                }
                (SASL_FINAL, Some(begun)) => {
                    begun.finish(&body)?;
                    (scram, must_bind) = (None, false);
                }
                _ => {
                    return Err(FollowError::unfit(
                        "pg_hba.conf must allow scram-sha-256, md5, password, cert, peer or trust",
                    ));
                }
            }
        }
    }

    fn choose_mechanism(
        &self,
        offered: &[u8],
        binding: ChannelBinding,
    ) -> Result<(&'static str, sasl::ChannelBinding), FollowError> {
        let is_offered =
            offered.split(|&byte| byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
        let certificate =
            self.transport.peer_certificate().filter(|_| binding != ChannelBinding::Disable);
        let (cause, channel) = match certificate.map(end_point_hash) {
            Some(Some(hash)) if is_offered => {
                return Ok((SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash)));
            }
            // This tells a server that did offer it that someone has removed the offer.
            Some(Some(_)) => ("the server does not offer it", sasl::ChannelBinding::unrequested()),
            Some(None) => (
                "the certificate's signature algorithm is not supported for it",
                sasl::ChannelBinding::unsupported(),
            ),
            None => ("the connection has no TLS", sasl::ChannelBinding::unsupported()),
        };
        if binding == ChannelBinding::Require {
            return Err(cannot_bind(cause));
        }
        Ok((SCRAM_SHA_256, channel))
    }
}
