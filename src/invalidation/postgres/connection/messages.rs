//! Sends and receives the messages of PostgreSQL's protocol.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::message::frontend;

use crate::invalidation::database::Server;
use crate::invalidation::error::{FollowError, take};
use crate::net::blocking::BlockingConnection;

/// One row of a query's result, as text.
pub type Row = Vec<String>;

/// A logged-in session, for queries or for the stream of the log.
pub struct Connection {
    pub transport: BlockingConnection,
    pub(super) server: Arc<Server>,
    pub timeout: Duration,
}

impl Connection {
    /// In the rows, NULL is the empty text. A statement that starts a stream returns once that has
    /// started.
    pub fn query(&mut self, statement: &str) -> Result<Vec<Row>, FollowError> {
        self.send(|out| frontend::query(statement, out))?;
        let mut rows = Ok(Vec::new());
        loop {
            match (self.receive(), &mut rows) {
                (Ok((b'D', row)), Ok(rows)) => rows.push(cells(&row)?),
                (Ok((b'Z' | b'W', _)), _) => return rows,
                (Ok(_), _) => {}
                (Err(error @ FollowError::Refused { .. }), _) => rows = Err(error),
                (Err(error), _) => return rows.and(Err(error)),
            }
        }
    }

    pub fn row<const CELLS: usize>(
        &mut self,
        statement: &str,
    ) -> Result<Option<[String; CELLS]>, FollowError> {
        Ok(self.rows(statement)?.into_iter().next())
    }

    pub fn rows<const CELLS: usize>(
        &mut self,
        statement: &str,
    ) -> Result<Vec<[String; CELLS]>, FollowError> {
        Ok(self.query(statement)?.into_iter().filter_map(|row| row.try_into().ok()).collect())
    }

    pub fn send_in_stream(&mut self, message: &[u8]) -> Result<(), FollowError> {
        self.send(|out| frontend::CopyData::new(message).map(|data| data.write(out)))
    }

    pub fn poll_input(&mut self, timeout: Duration) -> io::Result<()> {
        self.transport.poll_input(timeout)
    }

    /// The type and body of the next message that has arrived whole. It does not wait for one.
    pub fn next_message(&mut self) -> Result<Option<(u8, Bytes)>, FollowError> {
        let input = &mut self.transport.input;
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
        Err(FollowError::Refused { code: field(b"C"), message: field(b"M") })
    }

    pub fn receive(&mut self) -> Result<(u8, Bytes), FollowError> {
        loop {
            match self.next_message()? {
                Some(message) => return Ok(message),
                None => self.transport.await_input(self.timeout)?,
            }
        }
    }

    pub fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<(), FollowError> {
        let mut bytes = BytesMut::new();
        Ok(write(&mut bytes).and_then(|()| self.transport.send(&bytes))?)
    }
}

fn cells(mut row: &[u8]) -> Result<Row, FollowError> {
    let cell = |row: &mut &[u8]| {
        let length = row.try_get_i32()?.max(0);
        Ok(String::from_utf8_lossy(take(row, length as usize)?).into())
    };
    (0..row.try_get_u16()?).map(|_| cell(&mut row)).collect()
}
