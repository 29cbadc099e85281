//! A parser's position in its stream, which a takeover passes to the new process.

use serde::{Deserialize, Serialize};

use super::command::Exptime;

/// Where a parser stands in its stream, in a form that outlasts the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ParserState {
    #[default]
    Start,
    Text {
        skipping_bytes: usize,
    },
    InGet {
        leases: bool,
        with_cas: bool,
        touch: Option<Exptime>,
    },
    Binary {
        skipping_bytes: usize,
    },
    Lost,
}
