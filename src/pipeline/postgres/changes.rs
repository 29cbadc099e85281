//! From the messages of `pgoutput` to the keys of a transaction.

use std::borrow::Cow;
use std::collections::HashMap;

use bytes::Buf;

use super::checks::Table;
use crate::pipeline::keys::{Image, Keys};
use crate::pipeline::source::Subject;
use crate::pipeline::template::Value;
use crate::pipeline::trouble::{Trouble, Warnings, take};

const BYTEA: u32 = 17;
const PADDED_CHARACTERS: u32 = 1042;

/// Each template's index, and the column of each of its fields.
type Uses = Vec<(usize, Vec<Option<Column>>)>;

#[derive(Clone, Copy)]
struct Column {
    index: usize,
    type_id: u32,
    /// Whether the log has its old value.
    is_identity: bool,
}

enum Cell<'a> {
    Null,
    Unchanged,
    Text(&'a [u8]),
}

#[derive(Default)]
pub struct Changes {
    pub keys: Keys,
    /// Only those with templates.
    relations: HashMap<u32, Uses>,
    rendered: [Vec<u8>; 2],
    warnings: Warnings,
}

impl Changes {
    /// Any but the begin and the commit. `tables` are by template.
    pub fn on_message(
        &mut self,
        kind: u8,
        mut body: &[u8],
        subject: &Subject,
        tables: &[Table],
    ) -> Result<(), Trouble> {
        match kind {
            b'R' => self.on_relation(body, subject, tables)?,
            b'I' => self.on_row(&[Image::New], body, subject)?,
            b'U' => self.on_row(&[Image::Old, Image::New], body, subject)?,
            b'D' => self.on_row(&[Image::Old], body, subject)?,
            b'T' => {
                let (count, _options) = (body.try_get_u32()?, body.try_get_u8()?);
                for _ in 0..count {
                    let uses = self.relations.get(&body.try_get_u32()?).into_iter().flatten();
                    uses.for_each(|(index, _)| {
                        self.keys.add_extent(subject.templates[*index].extent())
                    });
                }
            }
            b'M' => {
                let (is_transactional, _place) = (body.try_get_u8()? == 1, body.try_get_u64()?);
                let (prefix, _length) = (text(&mut body)?, body.try_get_u32()?);
                match (prefix, is_transactional) {
                    (b"invalidate", true) if subject.statements_name_keys => {
                        self.keys.add_list(body)
                    }
                    (b"unmark", true) => self.keys.add_arrivals(body),
                    (b"invalidate" | b"unmark", false) => self.warnings.warn(
                        "ignoring a pg_logical_emit_message whose first argument is false".into(),
                    ),
                    _ => {}
                }
            }
            // Types and origins.
            b'Y' | b'O' => {}
            _ => {
                return Err(Trouble::unreadable(format!(
                    "a message has the unknown type {:?}",
                    char::from(kind)
                )));
            }
        }
        Ok(self.keys.spill_if_large(&subject.scratch_directory)?)
    }

    fn on_relation(
        &mut self,
        mut body: &[u8],
        subject: &Subject,
        tables: &[Table],
    ) -> Result<(), Trouble> {
        let (id, schema, name) = (body.try_get_u32()?, text(&mut body)?, text(&mut body)?);
        let (_identity, mut columns) = (body.try_get_u8()?, HashMap::new());
        for index in 0..body.try_get_u16()?.into() {
            let (is_identity, name) = (body.try_get_u8()? == 1, text(&mut body)?);
            let (type_id, _modifier) = (body.try_get_u32()?, body.try_get_u32()?);
            columns.insert(name, Column { index, type_id, is_identity });
        }
        let mut uses = Uses::new();
        for (index, (template, table)) in subject.templates.iter().zip(tables).enumerate() {
            if name == template.table.as_bytes()
                && table.schema.as_ref().is_none_or(|own| schema == own.as_bytes())
            {
                uses.push((
                    index,
                    template
                        .fields
                        .iter()
                        .map(|field| columns.get(field.column.as_bytes()).copied())
                        .collect(),
                ));
            }
        }
        self.relations.remove(&id);
        self.relations.extend((!uses.is_empty()).then_some((id, uses)));
        Ok(())
    }

    fn on_row(
        &mut self,
        images: &[Image],
        mut body: &[u8],
        subject: &Subject,
    ) -> Result<(), Trouble> {
        let Some(uses) = self.relations.get(&body.try_get_u32()?) else { return Ok(()) };
        let (mut old, mut new) = (Vec::new(), Vec::new());
        while !body.is_empty() {
            let cells = if body.try_get_u8()? == b'N' { &mut new } else { &mut old };
            *cells = tuple(&mut body)?;
        }
        let value = |image: Image, column: Column| {
            let (old, new) =
                (old.get(column.index).filter(|_| column.is_identity), new.get(column.index));
            let cell = match (image, old, new) {
                (Image::Old, Some(cell), _) | (Image::New, Some(cell), Some(Cell::Unchanged)) => {
                    cell
                }
                // An update has no old row if the identity is the same.
                (Image::Old, None, Some(cell)) if column.is_identity => cell,
                (Image::New, _, Some(cell)) => cell,
                _ => &Cell::Unchanged,
            };
            match (cell, column.type_id) {
                (Cell::Unchanged, _) => None,
                (Cell::Null, _) => Some(None),
                (Cell::Text(text), BYTEA) => {
                    Some(Some(Cow::Owned(hex::decode(text.get(2..)?).ok()?)))
                }
                (Cell::Text(text), PADDED_CHARACTERS) => {
                    Some(Some(Cow::Borrowed(text.trim_ascii_end())))
                }
                (Cell::Text(text), _) => Some(Some(Cow::Borrowed(*text))),
            }
        };
        for (index, columns) in uses {
            let values = [Image::Old, Image::New].map(|image| -> Vec<_> {
                columns.iter().map(|column| value(image, (*column)?)).collect()
            });
            let value = |image, field: usize| match &values[image as usize][field] {
                Some(Some(text)) => Value::Text(text),
                Some(None) => Value::Null,
                None => Value::Unknown,
            };
            let template = &subject.templates[*index];
            if !self.keys.add_row(template, images, value, &mut self.rendered) {
                self.warnings.warn(format!(
                    "the log does not show the columns of {template}, so each change deletes all its keys; \
                     the table or its REPLICA IDENTITY may have been altered"
                ));
            }
        }
        Ok(())
    }
}

fn tuple<'a>(input: &mut &'a [u8]) -> Result<Vec<Cell<'a>>, Trouble> {
    let cell = |input: &mut &'a [u8]| match input.try_get_u8()? {
        b'n' => Ok(Cell::Null),
        b'u' => Ok(Cell::Unchanged),
        _ => {
            let length = input.try_get_u32()?;
            take(input, length as usize).map(Cell::Text)
        }
    };
    (0..input.try_get_u16()?).map(|_| cell(input)).collect()
}

fn text<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Trouble> {
    let length = memchr::memchr(0, input).unwrap_or(input.len());
    Ok(&take(input, length + 1)?[..length])
}
