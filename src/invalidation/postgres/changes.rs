//! From the messages of `pgoutput` to the keys of a transaction.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Buf;
use uuid::Uuid;

use super::schema::{Oid, Schema};
use crate::base::warnings::Warnings;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::{FollowError, take};
use crate::invalidation::keys::{Field, Filter, Syntax, Template, Value};
use crate::invalidation::source::{Image, Inspection, TransactionKeys};

const BYTEA: Oid = 17;
const PADDED_CHARACTERS: Oid = 1042;
const UUID: Oid = 2950;

/// What the last inspection tells the reader of the log.
#[derive(Default, PartialEq)]
pub struct Decoding {
    /// While one of these problems stands, the log is not worth asking for.
    pub server_problems: Vec<String>,
    /// The templates, by each relation under whose name a followed table's changes can come.
    targets: HashMap<Oid, Vec<Arc<TemplateDecoding>>>,
    /// The index of each template with a wildcard, and the schemas in which it looks.
    pub wildcards: Vec<(usize, Vec<String>)>,
    /// The base type of each domain.
    base_types: HashMap<Oid, Oid>,
}

/// What the decoder needs to know of one table of one template.
#[derive(PartialEq)]
pub struct TemplateDecoding {
    /// The index of the template.
    pub index: usize,
    /// The template for this table, even if it was written with a wildcard.
    pub template: Template,
    pub syntaxes: Vec<Syntax>,
    /// Whether the log has the key's old values. A partition may lack them although the relation
    /// that publishes it claims them.
    pub has_old_values: bool,
}

#[derive(Clone, Copy)]
struct Column {
    index: usize,
    type_id: Oid,
    /// Whether the log has its old value.
    is_identity: bool,
}

enum Cell<'a> {
    Null,
    Unchanged,
    Text(&'a [u8]),
}

/// Decodes the messages of a transaction, and gathers its keys.
#[derive(Default)]
pub struct Changes {
    pub keys: TransactionKeys,
    /// Every relation that the log has described, since an inspection may yet find that one is
    /// followed. Each has its columns by name.
    relations: HashMap<Oid, HashMap<Box<[u8]>, Column>>,
    /// The schema and the name of each of those.
    names: HashMap<Oid, [String; 2]>,
    /// The relation that the last message described. If a change of another follows, this is its
    /// partition.
    described: Option<Oid>,
    /// By root, its partitions whose identity lacks a column of the root's.
    narrower_partitions: HashMap<Oid, HashSet<Oid>>,
    rendered: [Vec<u8>; 2],
    warnings: Warnings,
}

pub fn syntax_of(base_type: Oid) -> Syntax {
    match base_type {
        16 => Syntax::Boolean,
        BYTEA => Syntax::Bytes,
        20 | 21 | 23 | 26 => Syntax::Integer,
        1082 | 1083 | 1114 | 1184 | 1266 => Syntax::Time,
        1700 => Syntax::Decimal,
        UUID => Syntax::Uuid,
        _ => Syntax::Text,
    }
}

impl Decoding {
    pub fn new(schema: &Schema, of_server: &Inspection) -> Self {
        let schemas = schema.matches.iter().map(|matches| matches.schemas.clone()).enumerate();
        Self {
            server_problems: of_server.problems.iter().map(|it| it.cause.clone()).collect(),
            targets: HashMap::new(),
            wildcards: schemas.filter(|(_, schemas)| !schemas.is_empty()).collect(),
            base_types: schema.types.keys().map(|&id| (id, schema.base_type(id))).collect(),
        }
    }

    pub fn add(&mut self, relations: impl Iterator<Item = Oid>, target: TemplateDecoding) {
        let target = Arc::new(target);
        relations.for_each(|id| self.targets.entry(id).or_default().push(Arc::clone(&target)));
    }

    fn targets_of(&self, relation: Oid) -> &[Arc<TemplateDecoding>] {
        self.targets.get(&relation).map_or(&[], Vec::as_slice)
    }

    fn base_type(&self, id: Oid) -> Oid {
        self.base_types.get(&id).copied().unwrap_or(id)
    }
}

/// The value that a field takes from a column's text. `None` if the text is not of that type.
pub fn value_of<'a>(text: &'a [u8], base_type: Oid, field: &Field) -> Option<Cow<'a, [u8]>> {
    Some(match (base_type, field.first_filter()) {
        (BYTEA, _) => hex::decode(text.get(2..)?).ok()?.into(),
        (PADDED_CHARACTERS, _) => text.trim_ascii_end().into(),
        (UUID, Some(Filter::Hex)) => Uuid::try_parse_ascii(text).ok()?.as_bytes().to_vec().into(),
        _ => text.into(),
    })
}

impl Changes {
    /// Takes any message but a begin or a commit.
    pub fn on_message(
        &mut self,
        kind: u8,
        mut body: &[u8],
        config: &SourceConfig,
        decoding: &Decoding,
    ) -> Result<(), FollowError> {
        if let (Some(described), b'I' | b'U' | b'D') = (self.described.take(), kind) {
            self.compare_identities({ body }.try_get_u32()?, described);
        }
        match kind {
            b'R' => self.on_relation(body)?,
            b'I' => self.on_row(&[Image::New], body, config, decoding)?,
            b'U' => self.on_row(&[Image::Old, Image::New], body, config, decoding)?,
            b'D' => self.on_row(&[Image::Old], body, config, decoding)?,
            b'T' => {
                let (count, _options) = (body.try_get_u32()?, body.try_get_u8()?);
                for _ in 0..count {
                    let id = body.try_get_u32()?;
                    self.cover_new_table(id, config, decoding);
                    for target in decoding.targets_of(id) {
                        self.keys.add_key_range(target.template.key_range());
                    }
                }
            }
            b'M' => {
                let (is_transactional, _lsn) = (body.try_get_u8()? == 1, body.try_get_u64()?);
                let (prefix, _length) = (text(&mut body)?, body.try_get_u32()?);
                match (prefix, is_transactional) {
                    (b"invalidate", true) => self.keys.add_list(body, config, &mut self.warnings),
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
                return Err(FollowError::unreadable(format!(
                    "a message has the unknown type {:?}",
                    char::from(kind)
                )));
            }
        }
        Ok(self.keys.spill_if_large(&config.scratch_directory)?)
    }

    fn on_relation(&mut self, mut body: &[u8]) -> Result<(), FollowError> {
        let (id, schema, name) = (body.try_get_u32()?, text(&mut body)?, text(&mut body)?);
        let (_identity, mut columns) = (body.try_get_u8()?, HashMap::new());
        for index in 0..body.try_get_u16()?.into() {
            let (is_identity, name) = (body.try_get_u8()? == 1, text(&mut body)?);
            let (type_id, _modifier) = (body.try_get_u32()?, body.try_get_u32()?);
            columns.insert(name.into(), Column { index, type_id, is_identity });
        }
        self.relations.insert(id, columns);
        self.names.insert(id, [schema, name].map(|text| String::from_utf8_lossy(text).into()));
        self.described = Some(id);
        Ok(())
    }

    /// A partition's changes come under its root's name and identity, but with its own old values.
    fn compare_identities(&mut self, root: Oid, partition: Oid) {
        let identity =
            |id| self.relations.get(&id).into_iter().flatten().filter(|it| it.1.is_identity);
        let own: HashSet<_> = identity(partition).map(|(name, _)| name).collect();
        if identity(root).any(|(name, _)| !own.contains(name)) {
            self.narrower_partitions.entry(root).or_default().insert(partition);
        } else if let Some(partitions) = self.narrower_partitions.get_mut(&root) {
            partitions.remove(&partition);
        }
    }

    /// Deletes the key range of a table that a wildcard matches, if no inspection has seen it yet.
    fn cover_new_table(&mut self, id: Oid, config: &SourceConfig, decoding: &Decoding) {
        for (index, schemas) in &decoding.wildcards {
            let template = &config.templates[*index];
            if !decoding.targets_of(id).iter().any(|target| target.index == *index)
                && let Some([schema, table]) = self.names.get(&id)
                && schemas.contains(schema)
                && template.matches_table(table, false)
            {
                self.keys.add_key_range(template.for_table(table).key_range());
            }
        }
    }

    fn on_row(
        &mut self,
        images: &[Image],
        mut body: &[u8],
        config: &SourceConfig,
        decoding: &Decoding,
    ) -> Result<(), FollowError> {
        let id = body.try_get_u32()?;
        self.cover_new_table(id, config, decoding);
        let targets @ [_, ..] = decoding.targets_of(id) else { return Ok(()) };
        let (columns, mut old, mut new) = (self.relations.get(&id), Vec::new(), Vec::new());
        while !body.is_empty() {
            let cells = if body.try_get_u8()? == b'N' { &mut new } else { &mut old };
            *cells = tuple(&mut body)?;
        }
        let cell = |image: Image, column: Column| {
            let (old, new) =
                (old.get(column.index).filter(|_| column.is_identity), new.get(column.index));
            match (image, old, new) {
                (Image::Old, Some(cell), _) | (Image::New, Some(cell), Some(Cell::Unchanged)) => {
                    cell
                }
                // An update has no old row if the identity is the same.
                (Image::Old, None, Some(cell)) if column.is_identity => cell,
                (Image::New, _, Some(cell)) => cell,
                _ => &Cell::Unchanged,
            }
        };
        // The log does not say which partition the row is in, and gives NULL for what it lacks.
        let may_be_left_out = |name: &[u8], column: Column| {
            let lacks = |id| self.relations[id].get(name).is_none_or(|it| !it.is_identity);
            !matches!(old.get(column.index), Some(Cell::Text(_)))
                && self.narrower_partitions.get(&id).is_some_and(|it| it.iter().any(lacks))
        };
        let is_unchanged = |name: &String| {
            let Some(&column) = columns.and_then(|it| it.get(name.as_bytes())) else {
                return false;
            };
            !may_be_left_out(name.as_bytes(), column)
                && match (cell(Image::Old, column), cell(Image::New, column)) {
                    (Cell::Null, Cell::Null) => true,
                    (Cell::Text(old), Cell::Text(new)) => old == new,
                    _ => false,
                }
        };
        for target in targets {
            let template = &target.template;
            if !target.has_old_values && images.contains(&Image::Old) {
                self.keys.add_key_range(template.key_range());
                continue;
            }
            let (watched, is_update) = (&template.watched, images.len() == 2);
            if is_update && !watched.is_empty() && watched.iter().all(is_unchanged) {
                continue;
            }
            // `None` if it is unknown, and `Some(None)` for NULL.
            let values = [Image::Old, Image::New].map(|image| -> Vec<_> {
                let values = template.fields().iter().map(|field| {
                    let column = *columns?.get(field.column.as_bytes())?;
                    match cell(image, column) {
                        _ if image == Image::Old
                            && may_be_left_out(field.column.as_bytes(), column) =>
                        {
                            None
                        }
                        Cell::Unchanged => None,
                        Cell::Null => Some(None),
                        Cell::Text(text) => {
                            value_of(text, decoding.base_type(column.type_id), field).map(Some)
                        }
                    }
                });
                values.collect()
            });
            let value = |image, field: usize| match &values[image as usize][field] {
                Some(Some(text)) => Value::Text(text),
                Some(None) => Value::Null,
                None => Value::Unknown,
            };
            if !self.keys.add_row(
                (target.index, template, &target.syntaxes),
                images,
                value,
                &mut self.rendered,
            ) {
                self.warnings.warn(format!(
                    "the log does not show the columns of {template}, so each change deletes all its keys; \
                     the table or its REPLICA IDENTITY may have been altered"
                ));
            }
        }
        Ok(())
    }
}

fn tuple<'a>(input: &mut &'a [u8]) -> Result<Vec<Cell<'a>>, FollowError> {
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

/// Takes a text that ends in a zero byte.
pub fn text<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], FollowError> {
    let length = memchr::memchr(0, input).unwrap_or(input.len());
    Ok(&take(input, length + 1)?[..length])
}
