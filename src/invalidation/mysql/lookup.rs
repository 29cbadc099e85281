//! Lookups in MySQL and MariaDB, as prepared statements.

use bytes::{Buf, BufMut};
use mysql_common::constants::{ColumnFlags, ColumnType};
use mysql_common::io::{BufMutExt, ParseBuf};
use mysql_common::packets::Column;
use uuid::Uuid;

use super::connection::{Connection, counted, is_end};
use super::tokens::quoted;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::{FollowError, take};
use crate::invalidation::keys::{Field, Filter, KeyFormat, Query, Syntax};
use crate::invalidation::source::{
    Binding, Found, LOOKUP_TIMEOUT, LookupConnection, Parameter, batched_sql,
};

const COM_STMT_PREPARE: u8 = 0x16;
const COM_STMT_EXECUTE: u8 = 0x17;
const COM_STMT_CLOSE: u8 = 0x19;
const BINARY_COLLATION: u16 = 63;
const IS_UNSIGNED: u8 = 0x80;
/// A binary row's bitmap of NULLs starts with two spare bits.
const SPARE_NULL_BITS: usize = 2;
/// The error codes of a shutdown, a lock's timeout, a deadlock, a kill, and a statement's timeout.
const TRANSIENT: [&str; 7] = ["1053", "1205", "1213", "1317", "1927", "1969", "3024"];

/// A read-only session. It is in UTC, as the log's timestamps are.
pub struct MysqlLookups(Connection);

/// A statement that the server has prepared.
struct Prepared {
    id: u32,
    columns: Vec<Column>,
}

impl LookupConnection for MysqlLookups {
    fn open(config: &SourceConfig) -> Result<Self, FollowError> {
        let mut connection = Connection::open(&config.database)?;
        let timeout = match connection.is_mariadb {
            true => format!("max_statement_time = {}", LOOKUP_TIMEOUT.as_secs_f64()),
            false => format!("max_execution_time = {}", LOOKUP_TIMEOUT.as_millis()),
        };
        connection.query(&format!(
            "SET NAMES utf8mb4, autocommit = 1, time_zone = '+00:00', lock_wait_timeout = 1, {timeout}"
        ))?;
        connection.query("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY")?;
        if !config.database.name.is_empty() {
            connection.query(&format!("USE {}", quoted(&config.database.name)))?;
        }
        Ok(Self(connection))
    }

    fn run(
        &mut self,
        (key, query): (&KeyFormat, &Query),
        bindings: &[Binding],
        limit: usize,
    ) -> Result<Found, FollowError> {
        // The batch has every value as text, so the types come from the query alone.
        let described = self.prepare(&query.sql(|_| "?".into()), query.parameters.len())?;
        self.close(described.id)?;
        let selections = key.fields.iter().map(|field| selection(field, &described.columns));
        let (syntaxes, columns): (Vec<_>, Vec<_>) = selections.collect::<Result<_, _>>()?;
        let sql = batched_sql(query, &columns, [bindings.len(), limit], |_| "?".into());
        let parameters = Vec::from_iter(bindings.iter().flatten());
        let Prepared { id, .. } = self.prepare(&sql, parameters.len())?;
        self.0.command(&execution(id, &parameters))?;
        self.0.receive()?;
        self.definitions(columns.len())?;
        let mut found = Found::new(syntaxes);
        loop {
            let packet = self.0.receive()?;
            if is_end(&packet) {
                return self.close(id).map(|()| found);
            }
            found.push(row(&packet, &found.syntaxes)?)?;
        }
    }

    fn is_transient(code: &str) -> bool {
        TRANSIENT.contains(&code)
    }
}

impl MysqlLookups {
    fn prepare(&mut self, sql: &str, parameter_count: usize) -> Result<Prepared, FollowError> {
        self.0.command(&[&[COM_STMT_PREPARE], sql.as_bytes()].concat())?;
        let packet = self.0.receive()?;
        let mut rest = packet.get(1..).unwrap_or_default();
        let (id, column_count) = (rest.try_get_u32_le()?, rest.try_get_u16_le()?);
        if usize::from(rest.try_get_u16_le()?) != parameter_count {
            return Err(FollowError::unfit(
                "it has a ? or a comment; write parameters as {column}",
            ));
        }
        self.definitions(parameter_count)?;
        Ok(Prepared { id, columns: self.definitions(column_count.into())? })
    }

    fn definitions(&mut self, count: usize) -> Result<Vec<Column>, FollowError> {
        let definitions = (0..count).map(|_| Ok(ParseBuf(&self.0.receive()?).parse(())?));
        let definitions = definitions.collect::<Result<_, FollowError>>()?;
        if count > 0 {
            self.0.receive()?;
        }
        Ok(definitions)
    }

    fn close(&mut self, id: u32) -> Result<(), FollowError> {
        self.0.command(&[&[COM_STMT_CLOSE][..], &id.to_le_bytes()].concat())
    }
}

/// The syntax of a field's column, and the expression that gives its value as the log would.
fn selection(field: &Field, columns: &[Column]) -> Result<(Syntax, String), FollowError> {
    use ColumnType::*;
    let name = &field.column;
    let Some(column) = columns.iter().find(|it| it.name_str().eq_ignore_ascii_case(name)) else {
        let names = Vec::from_iter(columns.iter().map(Column::name_str));
        return Err(FollowError::unfit(format!("it selects no column {name:?}, only {names:?}")));
    };
    let (flags, length) = (column.flags(), column.column_length());
    let syntax = match column.column_type() {
        MYSQL_TYPE_BIT | MYSQL_TYPE_YEAR => Syntax::Integer,
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG
        | MYSQL_TYPE_LONGLONG => match u8::try_from(length) {
            Ok(width) if flags.contains(ColumnFlags::ZEROFILL_FLAG) => Syntax::ZeroFilled(width),
            _ => Syntax::Integer,
        },
        MYSQL_TYPE_NEWDECIMAL => Syntax::Decimal,
        MYSQL_TYPE_DATE | MYSQL_TYPE_DATETIME | MYSQL_TYPE_TIMESTAMP | MYSQL_TYPE_TIME => {
            Syntax::Time
        }
        // MariaDB describes a UUID as unsigned text of 36 characters, at four bytes each.
        MYSQL_TYPE_STRING if flags.contains(ColumnFlags::UNSIGNED_FLAG) && length == 4 * 36 => {
            match field.first_filter() {
                Some(Filter::Uuid | Filter::Hex) => Syntax::Uuid,
                _ => Syntax::Text,
            }
        }
        MYSQL_TYPE_STRING
        | MYSQL_TYPE_VAR_STRING
        | MYSQL_TYPE_VARCHAR
        | MYSQL_TYPE_ENUM
        | MYSQL_TYPE_TINY_BLOB
        | MYSQL_TYPE_BLOB
        | MYSQL_TYPE_MEDIUM_BLOB
        | MYSQL_TYPE_LONG_BLOB => match column.character_set() {
            BINARY_COLLATION => Syntax::Bytes,
            _ => Syntax::Text,
        },
        _ => return Err(FollowError::unfit(format!("{name} has a type that no key can have"))),
    };
    let as_number =
        if matches!(syntax, Syntax::Integer | Syntax::ZeroFilled(_)) { " + 0" } else { "" };
    Ok((syntax, format!("CONCAT(found.{}{as_number})", quoted(name))))
}

fn execution(id: u32, parameters: &[&Parameter]) -> Vec<u8> {
    let (mut nulls, mut types, mut values) =
        (vec![0; parameters.len().div_ceil(8)], vec![], vec![]);
    for (index, parameter) in parameters.iter().enumerate() {
        let (column_type, flags) = match parameter {
            Parameter::Null => {
                nulls[index / 8] |= 1 << (index % 8);
                (ColumnType::MYSQL_TYPE_NULL, 0)
            }
            Parameter::Integer(number) => {
                values.put_u64_le(*number as u64);
                let flags = if i64::try_from(*number).is_ok() { 0 } else { IS_UNSIGNED };
                (ColumnType::MYSQL_TYPE_LONGLONG, flags)
            }
            Parameter::Bytes(bytes) => {
                values.put_lenenc_str(bytes);
                (ColumnType::MYSQL_TYPE_BLOB, 0)
            }
            Parameter::Text(text) => {
                values.put_lenenc_str(text);
                (ColumnType::MYSQL_TYPE_VAR_STRING, 0)
            }
        };
        types.extend([column_type as u8, flags]);
    }
    let (no_cursor, iterations) = ([0], 1_u32.to_le_bytes());
    let has_types = Vec::from_iter((!parameters.is_empty()).then_some(1));
    let head = [&[COM_STMT_EXECUTE][..], &id.to_le_bytes(), &no_cursor, &iterations].concat();
    [head, nulls, has_types, types, values].concat()
}

/// A row of the binary protocol, all of whose values are strings.
fn row(packet: &[u8], syntaxes: &[Syntax]) -> Result<Vec<Option<Vec<u8>>>, FollowError> {
    let mut rest = packet.get(1..).unwrap_or_default();
    let nulls = take(&mut rest, (SPARE_NULL_BITS + syntaxes.len()).div_ceil(8))?;
    let value = |(bit, syntax): (usize, &Syntax)| {
        if nulls[bit / 8] >> (bit % 8) & 1 == 1 {
            return Ok(None);
        }
        let text = counted(&mut rest)?;
        let uuid = Uuid::try_parse_ascii(text).ok().filter(|_| *syntax == Syntax::Uuid);
        Ok(Some(uuid.map_or_else(|| text.into(), |uuid| uuid.as_bytes().into())))
    };
    (SPARE_NULL_BITS..).zip(syntaxes).map(value).collect()
}
