//! The deletes of one transaction, as records. Past a megabyte they wait in a file.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use super::lookup::{Parameter, PendingLookups};
use crate::base::warnings::Warnings;
use crate::invalidation::config::{SourceConfig, StatementKeys};
use crate::invalidation::keys::{KeyFormat, Syntax, Template, Value, covers, write_arrivals};
use crate::protocol::{Invalidation, MAX_KEY_BYTES, Record, is_separator};

const MAX_HELD_BYTES: usize = 1 << 20;
/// Past this many key ranges, a row's prefix is widened to its template's.
const MAX_ROW_PREFIXES: usize = 256;

/// The keys and key ranges that one transaction invalidates.
#[derive(Default)]
pub struct TransactionKeys {
    records: Vec<u8>,
    /// Earlier records, in pieces that each follow their length.
    spill: Option<File>,
    /// Each range is kept once, because a prefix delete costs a sweep.
    key_ranges: BTreeSet<Invalidation>,
    /// The follower makes these once the commit is visible.
    pub lookups: PendingLookups,
    pub count: u64,
    /// How many names could not be keys, so that no cache holds them.
    pub invalid: u64,
    /// Any key that the log could name may be stale. The follower knows which those are.
    pub covers_everything: bool,
    pub covers_gap: bool,
    pub has_statement_keys: bool,
    /// The log has left out a statement's text, and with it any keys that it named.
    pub lacks_statement: bool,
}

/// Which side of a change a row is from: before it or after it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Image {
    Old,
    New,
}

impl TransactionKeys {
    pub fn from_records(records: Vec<u8>) -> Self {
        Self { records, ..Self::default() }
    }

    /// `None` if the keys have spilled to a file, or are not all known. Records cannot hold a
    /// lookup, so each becomes its template's key range.
    pub fn into_records(mut self) -> Option<Vec<u8>> {
        self.key_ranges.extend(self.lookups.0.into_values().map(|lookup| lookup.key_range));
        let are_known = self.spill.is_none() && !self.covers_everything && !self.lacks_statement;
        are_known.then(|| with_key_ranges(self.records, &self.key_ranges))
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
            && self.spill.is_none()
            && self.key_ranges.is_empty()
            && self.lookups.0.is_empty()
            && !(self.covers_everything || self.lacks_statement)
    }

    /// Roughly the memory that the keys take. A spill file's descriptor counts for much.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + self.records.len()
            + self.key_ranges.len() * MAX_KEY_BYTES
            + self.lookups.weight()
            + self.spill.as_ref().map_or(0, |_| MAX_HELD_BYTES)
    }

    pub fn key_range_count(&self) -> u64 {
        self.key_ranges.len() as u64
    }

    pub fn add_key_range(&mut self, key_range: Invalidation) {
        self.key_ranges.insert(key_range);
    }

    pub fn add_gap(&mut self) {
        (self.covers_everything, self.covers_gap) = (true, true);
    }

    /// Adds keys that white space separates, as a statement's comment or message has them.
    pub fn add_list(&mut self, list: &[u8], config: &SourceConfig, warnings: &mut Warnings) {
        if config.statement_keys == StatementKeys::Ignored {
            return warnings.warn("a statement names keys, which --templates-only ignores".into());
        }
        let earlier = self.count;
        list.split(u8::is_ascii_whitespace).for_each(|key| self.add(key));
        self.has_statement_keys |= self.count > earlier;
    }

    /// `list` is the id of a write, and then the keys whose markers the write set.
    pub fn add_arrivals(&mut self, list: &[u8]) {
        self.invalid += u64::from(!write_arrivals(list, &mut self.records));
    }

    /// Adds a row's keys. `value` gives a field's value in an image. Returns whether the log showed
    /// enough of the row. If not, all keys of the template are deleted.
    pub fn add_row<'v>(
        &mut self,
        (index, template, syntaxes): (usize, &Template, &[Syntax]),
        images: &[Image],
        value: impl Fn(Image, usize) -> Value<'v>,
        [rendered, earlier]: &mut [Vec<u8>; 2],
    ) -> bool {
        let key = &template.key;
        if key.is_constant() {
            self.add_key_range(key.key_range());
            return true;
        }
        if template.query.is_some() {
            return images.iter().all(|&image| {
                self.add_lookup((index, template, syntaxes), |field| value(image, field))
            });
        }
        earlier.clear();
        for &image in images {
            rendered.clear();
            if !key.render(syntaxes, |field| value(image, field), rendered) {
                self.add_key_range(key.key_range());
                return false;
            }
            if rendered != earlier {
                self.add_rendered(key, rendered);
            }
            std::mem::swap(rendered, earlier);
        }
        true
    }

    /// Adds the keys or prefixes that `format` has rendered.
    pub fn add_rendered(&mut self, format: &KeyFormat, rendered: &[u8]) {
        let Some(rendered) = rendered.strip_suffix(b" ") else { return };
        for key in rendered.split(|&byte| byte == b' ') {
            match format.as_range(key) {
                Some(key_range) => self.add_narrow_range(key_range, format.key_range()),
                None => self.add(key),
            }
        }
    }

    pub fn spill_if_large(&mut self, directory: &Path) -> io::Result<()> {
        if self.records.len() < MAX_HELD_BYTES {
            return Ok(());
        }
        let file = match &mut self.spill {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(directory)?),
        };
        file.write_all(&self.records.len().to_ne_bytes())?;
        file.write_all(&self.records)?;
        self.records.clear();
        Ok(())
    }

    /// Gives `take` whole records, a bounded amount at a time.
    pub fn drain(self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        if let Some(mut file) = self.spill {
            let (end, mut piece) = (file.stream_position()?, Vec::new());
            file.rewind()?;
            while file.stream_position()? < end {
                let mut length = [0; size_of::<usize>()];
                file.read_exact(&mut length)?;
                piece.resize(usize::from_ne_bytes(length), 0);
                file.read_exact(&mut piece)?;
                take(&piece)?;
            }
        }
        take(&with_key_ranges(self.records, &self.key_ranges))
    }

    fn add_lookup<'v>(
        &mut self,
        (index, template, syntaxes): (usize, &Template, &[Syntax]),
        value: impl Fn(usize) -> Value<'v>,
    ) -> bool {
        let parameter =
            |field| Parameter::new(value(field), syntaxes.get(field).copied().unwrap_or_default());
        let binding: Option<Vec<_>> = (0..template.fields().len()).map(parameter).collect();
        let is_known = binding.is_some();
        match binding {
            Some(_) => self.lookups.add(index, &template.key_range(), binding),
            None => self.add_key_range(template.key_range()),
        }
        is_known
    }

    fn add_narrow_range(&mut self, narrow: Invalidation, wide: Invalidation) {
        if self.key_ranges.contains(&wide) || self.key_ranges.contains(&narrow) {
            return;
        }
        if self.key_ranges.len() < MAX_ROW_PREFIXES {
            return self.add_key_range(narrow);
        }
        self.key_ranges.retain(|key_range| !covers(&wide, key_range));
        self.add_key_range(wide);
    }

    fn add(&mut self, key: &[u8]) {
        if key.len() > MAX_KEY_BYTES || key.iter().any(|&byte| is_separator(byte)) {
            self.invalid += 1;
        } else if !key.is_empty() {
            self.count += 1;
            Record::of_key(key).write(&mut self.records);
        }
    }
}

fn with_key_ranges(mut records: Vec<u8>, key_ranges: &BTreeSet<Invalidation>) -> Vec<u8> {
    records.extend(Invalidation::records(key_ranges));
    records
}
