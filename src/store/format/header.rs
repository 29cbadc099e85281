//! The start of the mapping: what it is, who serves it, and when it last was served.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use rapidhash::v3::rapidhash_v3;

use super::extents::FlashShape;
use super::layout::HeaderField;
use super::mapping::{Field, Record, WORD_BYTES};
use crate::base::time::{Moment, UnixTime};
use crate::store::alloc::pool;
use crate::store::shard::Shard;
use crate::store::{Config, Store};

pub const FORMAT_VERSION: u64 = 2;
pub const HEADER_BYTES: usize = HeaderField::WORDS * WORD_BYTES;
const MAGIC: [u8; WORD_BYTES] = *b"lookasid";
/// Text may start with the magic too, as this program's log does, but has no zeros after it.
const MAX_FORMAT_VERSION: u64 = u16::MAX as u64;

/// Far more than a shard takes between two calls of [`Shard::note_alive`].
const WRITES_BETWEEN_NOTES: u64 = 1 << 26;

/// The process that may change the mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(pub u64);

impl Owner {
    pub const NOBODY: Self = Self(0);
}

/// The boot and the file in which a cache was served. From it the next owner tells the time, and
/// whether the file is the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BootIdentity {
    /// Differs after each boot of the machine.
    pub boot: u64,
    /// By the owner's clock.
    pub booted_at: Moment,
    pub inode: u64,
    /// The device and inode that name the owner's locks on directories, or zeros for this file's own.
    /// They outlast a copy into a new file.
    pub lock_name: [u64; 2],
}

/// Why the contents of a file cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("has format version {0}, and this program reads versions 1 to {FORMAT_VERSION}")]
    Version(u64),
    #[error("is truncated")]
    Truncated,
    #[error("has a damaged or unfinished header")]
    Damaged,
}

/// A copy of a header, which may be cut short.
pub struct SavedHeader(Vec<u8>);

impl SavedHeader {
    /// `None` unless the bytes are the start of a cache, of any version.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let [magic, version, ..] = *bytes.as_chunks().0 else { return None };
        let is_ours = magic == MAGIC && u64::from_le_bytes(version) <= MAX_FORMAT_VERSION;
        is_ours.then(|| Self(bytes.into()))
    }

    /// Returns `config` with the size, the shards and the flash that the file has.
    pub fn check(&self, config: Config, file_bytes: u64) -> Result<Config, Mismatch> {
        let [memory_bytes, shards] =
            [HeaderField::MemoryBytes, HeaderField::Shards].map(|field| self.get(field) as usize);
        let flash = FlashShape {
            identity: self.get(HeaderField::FlashIdentity),
            extents: self.get(HeaderField::FlashExtents) as usize,
        };
        let config = Config { memory_bytes, shards, flash, ..config };
        Err(match self.get(HeaderField::FormatVersion) {
            _ if self.0.len() < HEADER_BYTES => Mismatch::Truncated,
            0 => Mismatch::Damaged,
            version if version > FORMAT_VERSION => Mismatch::Version(version),
            _ if self.get(HeaderField::Checksum) != checksum(|field| self.get(field)) => {
                Mismatch::Damaged
            }
            _ if file_bytes < memory_bytes as u64 => Mismatch::Truncated,
            _ if config.check().is_err() => Mismatch::Damaged,
            _ if !self.has_plausible_pool(&config) || !self.has_plausible_times() => {
                Mismatch::Damaged
            }
            _ => return Ok(config),
        })
    }

    /// The pool's counts change all the time, so the checksum cannot cover them.
    fn has_plausible_pool(&self, config: &Config) -> bool {
        let layout = config.layout();
        pool::is_plausible(&layout, |field| self.get(field), self.owner() == Owner::NOBODY)
    }

    /// The clock resumes from these times, and would stand still for good at the end of its range.
    fn has_plausible_times(&self) -> bool {
        self.alive_at().max(self.boot_identity().booted_at) < UnixTime::NEVER.into()
    }

    /// A cache that replaces this one starts here, so that no CAS value comes twice.
    pub fn unused_cas(&self) -> u64 {
        // Only damage could make it so large that the values after it overflow.
        self.get(HeaderField::CasCeiling) % (1 << 62)
    }

    pub fn owner(&self) -> Owner {
        Owner(self.get(HeaderField::Owner))
    }

    pub fn alive_at(&self) -> Moment {
        Moment(self.get(HeaderField::AliveAt))
    }

    pub fn boot_identity(&self) -> BootIdentity {
        BootIdentity {
            boot: self.get(HeaderField::Boot),
            booted_at: Moment(self.get(HeaderField::BootedAt)),
            inode: self.get(HeaderField::Inode),
            lock_name: [HeaderField::LockDevice, HeaderField::LockInode].map(|it| self.get(it)),
        }
    }

    fn get(&self, field: HeaderField) -> u64 {
        self.0.as_chunks().0.get(field.index()).copied().map_or(0, u64::from_le_bytes)
    }
}

fn checksum(get: impl Fn(HeaderField) -> u64) -> u64 {
    let fields = [HeaderField::MemoryBytes, HeaderField::Shards, HeaderField::HashSeed];
    // Version 1 has no flash, and its checksum leaves the zeros out.
    let flash = [HeaderField::FlashIdentity, HeaderField::FlashExtents].map(&get);
    let words = fields.map(&get).into_iter().chain(flash.into_iter().filter(|&word| word != 0));
    rapidhash_v3(&Vec::from_iter(words.flat_map(u64::to_le_bytes)))
}

impl Store {
    pub(in crate::store) fn header(&self) -> Record<'_, HeaderField> {
        self.layout.header(self.mapping.memory())
    }

    /// Writes the header of a zeroed mapping. The header is not valid until `format_shards` has
    /// returned.
    pub(in crate::store) fn format(&self, format_shards: impl FnOnce()) {
        let header = self.header();
        header.set(HeaderField::Magic, u64::from_le_bytes(MAGIC));
        header.set(HeaderField::FormatVersion, FORMAT_VERSION);
        header.set(HeaderField::CasCeiling, self.config.first_cas);
        header.set(HeaderField::MemoryBytes, self.layout.memory_bytes as u64);
        header.set(HeaderField::Shards, self.layout.shards as u64);
        header.set(HeaderField::HashSeed, self.config.seed);
        header.set(HeaderField::FlashIdentity, self.config.flash.identity);
        header.set(HeaderField::FlashExtents, self.config.flash.extents as u64);
        self.pool().lift_limit();
        format_shards();
        header.atomic(HeaderField::Checksum).store(checksum(|field| header.get(field)), Release);
    }

    /// Only the owner may call this, or a process that has the file to itself.
    pub fn set_owner(&self, owner: Owner) {
        self.header().atomic(HeaderField::Owner).store(owner.0, Release);
    }

    /// Of two processes that try this with the same `from`, one succeeds.
    pub fn change_owner(&self, from: Owner, to: Owner) -> bool {
        let owner = self.header().atomic(HeaderField::Owner);
        owner.compare_exchange(from.0, to.0, AcqRel, Acquire).is_ok()
    }

    /// Only the owner may call this, and must before it changes a shard.
    ///
    /// Each version of the format only gives a use to words that were zero, and that mean the right
    /// thing as zero. So this is all the migration that a file needs.
    pub fn upgrade_format(&self) {
        self.header().atomic(HeaderField::FormatVersion).store(FORMAT_VERSION, Release);
    }

    pub fn record(&self, boot_identity: BootIdentity) {
        self.header().set(HeaderField::LockDevice, boot_identity.lock_name[0]);
        self.header().set(HeaderField::LockInode, boot_identity.lock_name[1]);
        self.header().set(HeaderField::BootedAt, boot_identity.booted_at.0);
        self.header().atomic(HeaderField::Boot).store(boot_identity.boot, Release);
        self.header().set(HeaderField::Inode, boot_identity.inode);
    }

    pub fn alive_at(&self) -> Moment {
        Moment(self.header().get(HeaderField::AliveAt))
    }
}

impl Shard<'_> {
    /// Records that the cache is being served. Call it before serving, about once a second from
    /// then on, and after.
    pub fn note_alive(&self, now: Moment) {
        let (header, cas) =
            (self.store.header(), self.watermarks.cas(self.sequence() + WRITES_BETWEEN_NOTES));
        header.atomic(HeaderField::CasCeiling).fetch_max(cas, Relaxed);
        header.atomic(HeaderField::AliveAt).fetch_max(now.0, Relaxed);
    }
}
