//! Lookups in PostgreSQL, by its extended query protocol.

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use postgres_protocol::IsNull;
use postgres_protocol::escape::escape_identifier;
use postgres_protocol::message::frontend;

use super::changes::{syntax_of, text, value_of};
use super::connection::Connection;
use super::schema::Oid;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::{FollowError, take};
use crate::invalidation::keys::{Field, KeyFormat, Query};
use crate::invalidation::source::{
    Binding, Found, LOOKUP_TIMEOUT, LookupConnection, Parameter, batched_sql,
};

/// Classes of error that say nothing of a query or of the log: the connection, a conflict with
/// recovery, a lack of resources, a busy object, and a shutdown or a cancel.
const TRANSIENT_CLASSES: [&str; 5] = ["08", "40", "53", "55", "57"];

/// A read-only session.
pub struct PostgresLookups(Connection);

impl LookupConnection for PostgresLookups {
    fn open(config: &SourceConfig) -> Result<Self, FollowError> {
        let mut connection = Connection::open(&config.database, false)?;
        // With `row_security` off, a policy that would hide rows makes the query fail instead.
        connection.query(&format!(
            "SET default_transaction_read_only = on; SET default_transaction_isolation = 'read committed';
            SET row_security = off; SET statement_timeout = {}",
            LOOKUP_TIMEOUT.as_millis()
        ))?;
        Ok(Self(connection))
    }

    fn run(
        &mut self,
        (key, query): (&KeyFormat, &Query),
        bindings: &[Binding],
        limit: usize,
    ) -> Result<Found, FollowError> {
        let column = |field: &Field| format!("found.{}", escape_identifier(&field.column));
        let columns = Vec::from_iter(key.fields.iter().map(column));
        let sql = batched_sql(query, &columns, [bindings.len(), limit], |it| format!("${it}"));
        self.0.send(|out| request(&sql, bindings, out))?;
        let (mut types, mut found) = (Vec::new(), Found::new(Vec::new()));
        loop {
            match self.0.receive()? {
                (b'T', description) => {
                    types = column_types(&description)?;
                    found = Found::new(types.iter().copied().map(syntax_of).collect());
                }
                (b'D', message) => found.push(row(&message, &types, &key.fields)?)?,
                (b'Z', _) if types.len() == key.fields.len() => return Ok(found),
                (b'Z', _) => return Err(FollowError::unfit("its result lacks the key's columns")),
                _ => {}
            }
        }
    }

    fn is_transient(code: &str) -> bool {
        is_transient(code)
    }
}

pub fn is_transient(code: &str) -> bool {
    TRANSIENT_CLASSES.iter().any(|class| code.starts_with(class))
}

/// All values go as text, and the server infers their types from the query.
fn request(sql: &str, bindings: &[Binding], out: &mut BytesMut) -> io::Result<()> {
    let write = |parameter: &Parameter, out: &mut BytesMut| {
        match parameter {
            Parameter::Null => return Ok(IsNull::Yes),
            Parameter::Integer(number) => out.put_slice(number.to_string().as_bytes()),
            Parameter::Bytes(bytes) => {
                out.put_slice(format!("\\x{}", hex::encode(bytes)).as_bytes())
            }
            Parameter::Text(text) => out.put_slice(text),
        }
        Ok(IsNull::No)
    };
    frontend::parse("", sql, [], out)?;
    frontend::bind("", "", [], bindings.iter().flatten(), write, [], out)
        .map_err(|_| io::Error::other("it has too many parameters"))?;
    frontend::describe(b'P', "", out)?;
    frontend::execute("", 0, out)?;
    frontend::sync(out);
    Ok(())
}

/// The server gives a domain's base type.
fn column_types(mut description: &[u8]) -> Result<Vec<Oid>, FollowError> {
    let count = description.try_get_u16()?;
    let column_type = |_| {
        let (_name, _origin) = (text(&mut description)?, take(&mut description, 6)?);
        let (type_id, _size_and_format) = (description.try_get_u32()?, take(&mut description, 8)?);
        Ok(type_id)
    };
    (0..count).map(column_type).collect()
}

fn row(
    mut message: &[u8],
    types: &[Oid],
    fields: &[Field],
) -> Result<Vec<Option<Vec<u8>>>, FollowError> {
    message.try_get_u16()?;
    let cell = |(&type_id, field): (&Oid, &Field)| {
        let Ok(length) = usize::try_from(message.try_get_i32()?) else { return Ok(None) };
        let value = value_of(take(&mut message, length)?, type_id, field);
        Ok(Some(value.ok_or_else(|| FollowError::unfit("a value is not of its type"))?.into()))
    };
    types.iter().zip(fields).map(cell).collect()
}
