//! `lookaside get`, `set`, `delete` and `why`: one key from a shell.
//!
//! Each exits with 0 if the key was there or was stored, and with 1 if not.

use std::ffi::OsString;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Subcommand};
use percent_encoding::percent_decode;

use super::connection::ServerOptions;
use super::{tags, why};
use crate::base::time::unix_time;
use crate::protocol::upstream::is_sent_whole;
use crate::protocol::{
    Command, Exptime, KeyState, MAX_KEY_BYTES, Reply, Request, StoreCommand, StoreMode, escaped,
};
use crate::server::{StartError, duration};

/// The largest `-I`.
const MAX_VALUE_BYTES: u64 = 1 << 30;

/// A subcommand about one key.
#[derive(Subcommand)]
pub enum KeyTool {
    /// Print a key's value, byte for byte; exit with 1 on a miss
    Get(KeyOptions),
    /// Store a value
    Set {
        #[command(flatten)]
        key: KeyOptions,
        /// [default: standard input]
        value: Option<OsString>,
        /// How long the item lives, such as 90 or 5m; 0 is until it is evicted
        #[arg(long, value_name = "TIME", default_value = "0", value_parser = duration)]
        ttl: Duration,
        /// The client flags, which tell a client library how to decode the value
        #[arg(long, value_name = "NUMBER", default_value = "0")]
        flags: u32,
    },
    /// Delete a key; exit with 1 if it was not there
    Delete(KeyOptions),
    /// Tell which server has a key, or else why it is gone; exit with 1 if it is
    Why {
        #[command(flatten)]
        key: KeyOptions,
        /// Print the server's JSON, and the value's tags
        #[arg(long)]
        json: bool,
    },
}

/// A key, and where to ask for it.
#[derive(Args)]
pub struct KeyOptions {
    key: OsString,

    /// The key is percent-encoded, as watch and stats hotkeys show keys
    #[arg(long)]
    escaped: bool,

    #[command(flatten)]
    server: ServerOptions,
}

impl KeyTool {
    pub fn run(self) -> Result<ExitCode, StartError> {
        let is_there = match self {
            Self::Get(options) => get(&options)?,
            Self::Set { key, value, ttl, flags } => set(&key, value, ttl, flags)?,
            Self::Delete(options) => delete(&options)?,
            Self::Why { key, json } => why(&key, json)?,
        };
        Ok(ExitCode::from(u8::from(!is_there)))
    }
}

impl KeyOptions {
    fn key(&self) -> Result<Vec<u8>, StartError> {
        let given = self.key.as_bytes();
        let key = if self.escaped { percent_decode(given).collect() } else { given.to_vec() };
        let problem = match key.len() {
            0 => "the key is empty".into(),
            bytes if bytes > MAX_KEY_BYTES => {
                format!("the key has {bytes} bytes, and the limit is {MAX_KEY_BYTES}")
            }
            _ if !is_sent_whole(&key) => {
                "the key is too long for one with a space or a line break".into()
            }
            _ => return Ok(key),
        };
        Err(StartError::Usage(problem))
    }
}

fn get(options: &KeyOptions) -> Result<bool, StartError> {
    let key = options.key()?;
    let reply = options.server.ask(&Request::keyed(Command::GET, &key))?;
    let Reply::Hit(hit) = reply.get() else { return Ok(not_found(&key)) };
    print(hit.value)?;
    if io::stdout().is_terminal() && !hit.value.ends_with(b"\n") {
        print(b"\n")?;
    }
    Ok(true)
}

fn set(
    options: &KeyOptions,
    value: Option<OsString>,
    ttl: Duration,
    flags: u32,
) -> Result<bool, StartError> {
    let key = options.key()?;
    let value = value.map_or_else(read_value, |value| Ok(value.into_vec()))?;
    let exptime = match ttl.as_secs_f64().ceil() as u32 {
        0 => Exptime::NEVER,
        seconds => Exptime::after(seconds, unix_time()),
    };
    let command = Command::Store(StoreCommand::new(StoreMode::Set, flags, exptime, None));
    let request = Request { value: &value, ..Request::keyed(command, &key) };
    let is_stored = matches!(options.server.ask(&request)?.get(), Reply::Stored { .. });
    if !is_stored {
        tracing::info!("{} was not stored", escaped(&key));
    }
    Ok(is_stored)
}

fn delete(options: &KeyOptions) -> Result<bool, StartError> {
    let key = options.key()?;
    let reply = options.server.ask(&Request::keyed(Command::delete(0), &key))?;
    Ok(reply.get() == Reply::Deleted || not_found(&key))
}

fn why(options: &KeyOptions, as_json: bool) -> Result<bool, StartError> {
    let (key, server) = (options.key()?, &options.server);
    let explanation = tags::explain(server, &key)?;
    let tags = tags::check(server, &key, &explanation).unwrap_or_else(|error| {
        tracing::warn!("any tags of the value could not be checked: {error}");
        Vec::new()
    });
    let states = || explanation.findings.iter().map(|finding| &finding.state);
    let is_there = states().any(|state| matches!(state, KeyState::Stored(_)));
    let is_unanswered = states().next().is_some()
        && states().all(|state| matches!(state, KeyState::Unanswered { .. }));
    let text = match as_json {
        true => why::json(&explanation, &tags),
        false => why::text(&key, &explanation, &tags),
    };
    print(text.as_bytes())?;
    if is_unanswered {
        return Err(StartError::Unavailable("no server of this key has answered".into()));
    }
    Ok(is_there)
}

fn not_found(key: &[u8]) -> bool {
    tracing::info!("{} was not found", escaped(key));
    false
}

fn read_value() -> Result<Vec<u8>, StartError> {
    let (mut input, mut value) = (io::stdin().take(MAX_VALUE_BYTES + 1), Vec::new());
    input.read_to_end(&mut value).map_err(StartError::system("read the value"))?;
    if value.len() as u64 > MAX_VALUE_BYTES {
        return Err(StartError::Usage("the value is over 1 GiB, which no server takes".into()));
    }
    Ok(value)
}

fn print(bytes: &[u8]) -> Result<(), StartError> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.map_err(StartError::system("write the output")),
    }
}
