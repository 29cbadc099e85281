//! Who asked for a delete, if it was not a client: the word `by=LABEL@TIME` at the end of its line.
//!
//! The word travels as the request's `meta_flags`, which routers and cores pass on with the
//! request. The flags of a meta command start with a space, so neither is taken for the other.

use std::fmt::Write;

use percent_encoding::percent_decode_str;

use super::request::Request;
use super::text::url_encoded;
use super::tokens::number;

const START: &str = "by=";
const MAX_WORD_BYTES: usize = 200;
/// Leaves room for the start and the time.
const MAX_LABEL_BYTES: usize = MAX_WORD_BYTES - 16;
/// Stands among the tables for a statement that names keys. An encoded name has no parenthesis.
const STATEMENT: &str = "(statement)";

/// The word of a delete by which a router makes up for a change that a server has missed.
pub const BY_ROUTER: &[u8] = b"by=router";

/// The parts of the word. Both are visible ASCII.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin<'a> {
    /// The [`OriginKind`], and after a colon the tables, with commas between them.
    pub label: &'a str,
    /// When the pipeline read the change from the database's log.
    pub unix_time: Option<u32>,
}

/// Why a delete was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OriginKind {
    Commit,
    /// A commit's delete, made again for `--delete-again`.
    Repeat,
    /// All keys of a template go: for a commit, a change of the schema, or a gap in the log.
    Pipeline,
    Router,
}

impl OriginKind {
    fn name(self) -> &'static str {
        match self {
            Self::Commit => "commit",
            Self::Repeat => "repeat",
            Self::Pipeline => "pipeline",
            Self::Router => "router",
        }
    }

    /// The whole word. It names either all of the candidates or none, since a part would mislead.
    pub fn word(self, tables: &[String], may_be_statement: bool, unix_time: Option<u32>) -> String {
        let names = tables.iter().map(|table| url_encoded(table.as_bytes()).to_string());
        let list =
            Vec::from_iter(names.chain(may_be_statement.then(|| STATEMENT.into()))).join(",");
        let mut word = format!("{START}{}", self.name());
        if !list.is_empty() && self.name().len() + list.len() < MAX_LABEL_BYTES {
            let _ = write!(word, ":{list}");
        }
        if let Some(time) = unix_time {
            let _ = write!(word, "@{time}");
        }
        word
    }
}

impl<'a> Origin<'a> {
    /// `None` for a client's own request.
    #[inline]
    pub fn of(request: &Request<'a>) -> Option<Self> {
        Self::parse(request.meta_flags)
    }

    #[inline]
    pub(super) fn parse(word: &'a [u8]) -> Option<Self> {
        let rest = word.strip_prefix(START.as_bytes())?;
        if word.len() > MAX_WORD_BYTES || !rest.iter().all(u8::is_ascii_graphic) {
            return None;
        }
        let rest = str::from_utf8(rest).ok()?;
        let (label, unix_time) = match rest.split_once('@') {
            Some((label, time)) => (label, Some(number(time.as_bytes())?)),
            None => (rest, None),
        };
        (!label.is_empty()).then_some(Self { label, unix_time })
    }

    /// `None` if a client has made the label up.
    pub fn kind(&self) -> Option<OriginKind> {
        use OriginKind::{Commit, Pipeline, Repeat, Router};
        let name = self.label.split(':').next()?;
        [Commit, Repeat, Pipeline, Router].into_iter().find(|kind| kind.name() == name)
    }

    /// The tables whose templates can name the key. The change was to one of them.
    pub fn tables(&self) -> Vec<String> {
        let names = self.candidates().filter(|&name| name != STATEMENT);
        names.map(|name| percent_decode_str(name).decode_utf8_lossy().into()).collect()
    }

    /// Whether a statement may have named the key itself, whatever table it changed.
    pub fn may_be_statement(&self) -> bool {
        self.candidates().any(|name| name == STATEMENT)
    }

    fn candidates(&self) -> impl Iterator<Item = &'a str> {
        self.label.split_once(':').into_iter().flat_map(|(_, list)| list.split(','))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_table_name_stays_one_word_and_comes_back() {
        let tables = ["app.users".to_owned(), "a b,c@d\r\n(statement)".into()];
        let word = OriginKind::Repeat.word(&tables, false, Some(7));
        let origin = Origin::parse(word.as_bytes()).unwrap();
        assert_eq!((origin.kind(), origin.unix_time), (Some(OriginKind::Repeat), Some(7)));
        assert_eq!((origin.tables(), origin.may_be_statement()), (tables.into(), false));
    }

    #[test]
    fn a_list_that_is_too_long_is_left_out_whole() {
        for length in 150..220 {
            let tables = ["a".into(), "t".repeat(length)];
            let word = OriginKind::Pipeline.word(&tables, true, Some(u32::MAX));
            let origin = Origin::parse(word.as_bytes()).unwrap();
            assert_eq!(origin.tables().len(), if origin.may_be_statement() { 2 } else { 0 });
        }
    }
}
