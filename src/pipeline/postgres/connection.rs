//! A connection to PostgreSQL, for plain queries or for replication.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;

use crate::pipeline::database::Database;
use crate::pipeline::trouble::{Trouble, take};
use crate::wire::{PATIENCE, Wire};

/// Values must read the same whatever the role's settings.
const SETTINGS: [(&str, &str); 6] = [
    ("application_name", "lookaside"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("TimeZone", "UTC"),
    ("bytea_output", "hex"),
    // It is what ends the wait on a stream that has been cut off.
    ("wal_sender_timeout", "60s"),
];
/// Of a wrong user, password or database.
const CANNOT_LOG_IN: [&str; 3] = ["28000", "28P01", "3D000"];

pub type Row = Vec<String>;

pub struct Connection {
    wire: Wire,
    pub patience: Duration,
}

impl Connection {
    pub fn open(database: &Database, is_for_replication: bool) -> Result<Self, Trouble> {
        let mut connection = Self { wire: database.connect()?, patience: PATIENCE };
        match connection.log_in(database, is_for_replication) {
            Err(trouble) if CANNOT_LOG_IN.contains(&trouble.code()) => {
                Err(Trouble::unfit(trouble.to_string()))
            }
            outcome => outcome.map(|()| connection),
        }
    }

    /// NULL is the empty text. It also returns once a stream has started.
    pub fn query(&mut self, statement: &str) -> Result<Vec<Row>, Trouble> {
        self.send(|out| frontend::query(statement, out))?;
        let mut rows = Ok(Vec::new());
        loop {
            match (self.receive(), &mut rows) {
                (Ok((b'D', row)), Ok(rows)) => rows.push(cells(&row)?),
                (Ok((b'Z' | b'W', _)), _) => return rows,
                (Ok(_), _) => {}
                (Err(trouble @ Trouble::Refused { .. }), _) => rows = Err(trouble),
                (Err(trouble), _) => return rows.and(Err(trouble)),
            }
        }
    }

    pub fn row<const CELLS: usize>(
        &mut self,
        statement: &str,
    ) -> Result<Option<[String; CELLS]>, Trouble> {
        Ok(self.rows(statement)?.into_iter().next())
    }

    pub fn rows<const CELLS: usize>(
        &mut self,
        statement: &str,
    ) -> Result<Vec<[String; CELLS]>, Trouble> {
        Ok(self.query(statement)?.into_iter().filter_map(|row| row.try_into().ok()).collect())
    }

    pub fn send_in_stream(&mut self, message: &[u8]) -> Result<(), Trouble> {
        self.send(|out| frontend::CopyData::new(message).map(|data| data.write(out)))
    }

    pub fn poll_input(&mut self, patience: Duration) -> io::Result<()> {
        self.wire.poll_input(patience)
    }

    /// Of those that have arrived, with its type.
    pub fn next_message(&mut self) -> Result<Option<(u8, Bytes)>, Trouble> {
        let input = &mut self.wire.input;
        let Some(&[kind, length @ ..]) = input.first_chunk::<5>() else { return Ok(None) };
        let length = (u32::from_be_bytes(length) as usize).max(length.len());
        if input.len() <= length {
            return Ok(None);
        }
        let body = input.split_to(1 + length).freeze().split_off(5);
        if kind != b'E' {
            return Ok(Some((kind, body)));
        }
        let field = |name: &[u8]| {
            let text = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(name));
            String::from_utf8_lossy(text.unwrap_or_default()).replace(char::is_control, " ")
        };
        Err(Trouble::Refused { code: field(b"C"), message: field(b"M") })
    }

    fn receive(&mut self) -> Result<(u8, Bytes), Trouble> {
        loop {
            match self.next_message()? {
                Some(message) => return Ok(message),
                None => self.wire.await_input(self.patience)?,
            }
        }
    }

    fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<(), Trouble> {
        let mut bytes = BytesMut::new();
        Ok(write(&mut bytes).and_then(|()| self.wire.send(&bytes))?)
    }

    fn log_in(&mut self, database: &Database, is_for_replication: bool) -> Result<(), Trouble> {
        if database.wants_tls(true)? {
            self.send(|out| {
                frontend::ssl_request(out);
                Ok(())
            })?;
            self.wire.await_input(PATIENCE)?;
            if database.wants_tls(self.wire.input.get_u8() == b'S')? {
                database.start_tls(&mut self.wire)?;
            }
        }
        // No check may keep the fence waiting behind a lock.
        let role =
            if is_for_replication { ("replication", "database") } else { ("lock_timeout", "50ms") };
        let parameters = [("user", &database.user[..]), ("database", &database.name), role];
        self.send(|out| frontend::startup_message(parameters.into_iter().chain(SETTINGS), out))?;
        let password = database.password.as_deref().unwrap_or_default();
        let mut scram = None;
        loop {
            let mut body = match self.receive()? {
                (b'Z', _) => return Ok(()),
                (b'R', body) => body,
                _ => continue,
            };
            match (body.try_get_u32()?, &mut scram) {
                (0, None) => {}
                (3, None) => self.send(|out| frontend::password_message(password, out))?,
                (5, None) => {
                    let hash = md5_hash(
                        database.user.as_bytes(),
                        password,
                        body.try_get_u32()?.to_be_bytes(),
                    );
                    self.send(|out| frontend::password_message(hash.as_bytes(), out))?;
                }
                (10, none @ None) => {
                    let scram =
                        none.insert(ScramSha256::new(password, ChannelBinding::unsupported()));
                    self.send(|out| {
                        frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)
                    })?;
                }
                (11, Some(scram)) => {
                    scram.update(&body)?;
                    self.send(|out| frontend::sasl_response(scram.message(), out))?;
                }
                (12, begun @ Some(_)) => {
                    begun.take().map_or(Ok(()), |mut scram| scram.finish(&body))?
                }
                _ => {
                    return Err(Trouble::unfit(
                        "pg_hba.conf must allow scram-sha-256, md5, password, cert, peer or trust",
                    ));
                }
            }
        }
    }
}

fn cells(mut row: &[u8]) -> Result<Row, Trouble> {
    let cell = |row: &mut &[u8]| {
        let length = row.try_get_i32()?.max(0);
        Ok(String::from_utf8_lossy(take(row, length as usize)?).into())
    };
    (0..row.try_get_u16()?).map(|_| cell(&mut row)).collect()
}
