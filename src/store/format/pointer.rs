//! Where an item's value lies on flash.

use super::bits::Bits;

pub const POINTER_BYTES: usize = 12;

const OFFSET: Bits = Bits::lowest(30);
const EXTENT: Bits = OFFSET.then(16);
const GENERATION: Bits = EXTENT.then(18);

pub const MAX_EXTENT_BYTES: usize = OFFSET.max() as usize + 1;
pub const MAX_EXTENTS: usize = EXTENT.max() as usize + 1;
pub const MAX_GENERATION: u64 = GENERATION.max();

/// The number of an extent, among those of all flash files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExtentId(pub usize);

/// The place of a record, with the checksum that it must have. The checksum stays in memory, so a
/// block that is whole but outdated fails it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub extent: ExtentId,
    /// The extent's, when the record was written.
    pub generation: u64,
    pub offset: usize,
    pub checksum: u32,
}

impl Pointer {
    pub fn from_bytes(bytes: [u8; POINTER_BYTES]) -> Self {
        let [place @ .., a, b, c, d] = bytes;
        let place = u64::from_le_bytes(place);
        Self {
            extent: ExtentId(EXTENT.get(place) as usize),
            generation: GENERATION.get(place),
            offset: OFFSET.get(place) as usize,
            checksum: u32::from_le_bytes([a, b, c, d]),
        }
    }

    pub fn write(self, out: &mut [u8]) {
        let place = OFFSET.of(self.offset as u64)
            | EXTENT.of(self.extent.0 as u64)
            | GENERATION.of(self.generation);
        let (of_place, of_checksum) = out.split_at_mut(size_of::<u64>());
        of_place.copy_from_slice(&place.to_le_bytes());
        of_checksum.copy_from_slice(&self.checksum.to_le_bytes());
    }
}
