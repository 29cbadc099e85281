//! The settings that decide how a request is read and answered.

use std::time::Duration;

use crate::protocol::{Command, Dump, Failure, ItemLimit, Listing, Protocols, StatsGroup};

/// All that the engine needs of the flags.
pub struct CommandSettings {
    pub protocols: Protocols,
    pub item_limit: ItemLimit,
    pub uses_cas: bool,
    pub allows: AllowedCommands,
    pub allows_sasl: bool,
    pub lease_lifetime: Duration,
    /// Of `--guard-fills`.
    pub guarded_prefixes: Vec<Vec<u8>>,
    /// Ends a key's prefix for `stats detail`.
    pub prefix_delimiter: u8,
}

impl CommandSettings {
    #[inline]
    pub fn shown_cas(&self, cas: u64) -> u64 {
        if self.uses_cas { cas } else { 0 }
    }
}

/// Which of the commands that flags can forbid are allowed.
#[derive(Debug)]
pub struct AllowedCommands {
    pub shutdown: bool,
    pub flush: bool,
    pub dumps: bool,
    pub watch: bool,
}

impl AllowedCommands {
    pub fn forbidden_by_flag(&self, command: &Command) -> Option<Failure> {
        Some(match command {
            Command::Shutdown if !self.shutdown => Failure::ShutdownDisabled,
            Command::FlushAll(_) | Command::FlushPool if !self.flush => Failure::FlushDisabled,
            Command::DeletePrefix if !self.flush => Failure::DeletePrefixDisabled,
            Command::Watch(_) if !self.watch => Failure::WatchDisabled,
            Command::Stats(StatsGroup::HotKeys) if !self.dumps => Failure::HotKeysDisabled,
            Command::Stats(StatsGroup::Families) if !self.dumps => Failure::FamiliesDisabled,
            Command::Stats(StatsGroup::Curve) if !self.dumps => Failure::CurveDisabled,
            Command::Explain if !self.dumps => Failure::WhyDisabled,
            Command::Detail(_) if !self.dumps => Failure::DetailDisabled,
            Command::Dump(Dump { listing, .. }) if !self.dumps => match listing {
                Listing::Sizes => return None,
                Listing::Items => Failure::CachedumpDisabled,
                Listing::Metadata => Failure::MetadumpDisabled,
                Listing::Gets => Failure::KeyDumpDisabled,
            },
            _ => return None,
        })
    }
}
