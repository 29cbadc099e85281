//! A table's columns as its map describes them: how long each value is, and what text it stands
//! for.

use std::collections::HashMap;
use std::io::Write;

use bytes::Buf;
use encoding_rs::{EUC_JP, EUC_KR, Encoding, SHIFT_JIS, UTF_8};

use super::connection::{counted, packed};
use super::packed;
use crate::invalidation::error::{FollowError, take};

const BINARY_COLLATION: usize = 63;
/// MariaDB's newer collations of UTF-8, which its list leaves out.
const UNLISTED_UTF8: std::ops::Range<usize> = 2048..2560;

/// The encoding of each collation, by its id.
pub type Charsets = HashMap<usize, &'static Encoding>;

/// A column as a table map describes it.
pub struct Column {
    pub name: Vec<u8>,
    size: Size,
    kind: Kind,
    is_unsigned: bool,
    collation: usize,
    labels: Vec<Vec<u8>>,
}

#[derive(Clone, Copy)]
enum Size {
    Fixed(usize),
    /// A length of this many bytes comes first.
    Counted(usize),
}

/// Column types, grouped by what a map's optional metadata says of them, and by what a template can
/// make of them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Integer,
    Year,
    /// With its digits before the point and after it.
    Decimal([usize; 2]),
    Float,
    Bits,
    /// In a binary column, the log leaves out the zeros that pad a value to this length.
    Text {
        padded_bytes: usize,
    },
    OtherText,
    Enum,
    Set,
    Date,
    /// These three have the digits of their fraction.
    Timestamp(usize),
    Datetime(usize),
    Time(usize),
    Json,
    Other,
}

/// `None` for a character set that is unknown, or is not compatible with ASCII.
pub fn encoding_named(charset: &str) -> Option<&'static Encoding> {
    match charset {
        "utf8mb3" | "utf8mb4" | "ascii" => Some(UTF_8),
        "cp932" => Some(SHIFT_JIS),
        "euckr" => Some(EUC_KR),
        "ujis" | "eucjpms" => Some(EUC_JP),
        _ => Encoding::for_label(charset.as_bytes())
            .filter(|encoding| encoding.is_ascii_compatible()),
    }
}

/// `map` is the rest of a table map, from the count of columns on.
pub fn parse(mut map: &[u8], is_mariadb: bool) -> Result<Vec<Column>, FollowError> {
    let (types, mut details) = (counted(&mut map)?, counted(&mut map)?);
    let mut columns = types
        .iter()
        .map(|&code| Column::new(code, &mut details, is_mariadb))
        .collect::<Result<Vec<_>, _>>()?;
    take(&mut map, columns.len().div_ceil(8))?;
    while !map.is_empty() {
        let (field, mut body) = (map.try_get_u8()?, counted(&mut map)?);
        let concerns = |kind: Kind| match field {
            1 => matches!(kind, Kind::Integer | Kind::Year | Kind::Decimal(_) | Kind::Float),
            2 | 3 => matches!(kind, Kind::Text { .. } | Kind::OtherText),
            6 => kind == Kind::Enum,
            10 | 11 => matches!(kind, Kind::Enum | Kind::Set),
            _ => field == 4,
        };
        let mut concerned: Vec<_> =
            columns.iter_mut().filter(|column| concerns(column.kind)).collect();
        if let 2 | 10 = field {
            let default = packed(&mut body)?;
            concerned.iter_mut().for_each(|column| column.collation = default);
            while !body.is_empty() {
                let (index, collation) = (packed(&mut body)?, packed(&mut body)?);
                concerned
                    .get_mut(index)
                    .into_iter()
                    .for_each(|column| column.collation = collation);
            }
            continue;
        }
        for (index, column) in concerned.into_iter().enumerate() {
            match field {
                1 => {
                    column.is_unsigned =
                        body.get(index / 8).is_some_and(|bits| bits << (index % 8) >= 0x80)
                }
                4 => column.name = counted(&mut body)?.into(),
                6 => {
                    column.labels = (0..packed(&mut body)?)
                        .map(|_| counted(&mut body).map(Vec::from))
                        .collect::<Result<_, _>>()?
                }
                _ => column.collation = packed(&mut body)?,
            }
        }
    }
    Ok(columns)
}

impl Column {
    fn new(code: u8, details: &mut &[u8], is_mariadb: bool) -> Result<Self, FollowError> {
        let mut detail = || details.try_get_u8().map(usize::from);
        let counted_up_to = |bytes: usize| Size::Counted(if bytes > 255 { 2 } else { 1 });
        let text = Kind::Text { padded_bytes: 0 };
        let (size, kind) = match code {
            1 => (Size::Fixed(1), Kind::Integer),
            2 => (Size::Fixed(2), Kind::Integer),
            9 => (Size::Fixed(3), Kind::Integer),
            3 => (Size::Fixed(4), Kind::Integer),
            8 => (Size::Fixed(8), Kind::Integer),
            13 => (Size::Fixed(1), Kind::Year),
            4 | 5 => (Size::Fixed(detail()?), Kind::Float),
            246 => {
                let (total, fraction) = (detail()?, detail()?);
                let digits = [total.saturating_sub(fraction), fraction];
                (Size::Fixed(digits.map(packed::decimal_bytes).iter().sum()), Kind::Decimal(digits))
            }
            10 | 14 => (Size::Fixed(3), Kind::Date),
            // TIMESTAMP, DATETIME and TIME, old and new
            7 => (Size::Fixed(4), Kind::Other),
            12 => (Size::Fixed(8), Kind::Other),
            11 => (Size::Fixed(3), Kind::Other),
            17..=19 => match detail()? {
                digits if code == 17 => {
                    (Size::Fixed(4 + digits.div_ceil(2)), Kind::Timestamp(digits))
                }
                digits if code == 18 => {
                    (Size::Fixed(5 + digits.div_ceil(2)), Kind::Datetime(digits))
                }
                digits => (Size::Fixed(3 + digits.div_ceil(2)), Kind::Time(digits)),
            },
            16 => (Size::Fixed(detail()?.min(1) + detail()?), Kind::Bits),
            // VARCHAR and BLOB, and MariaDB's compressed ones
            15 | 253 => (counted_up_to(detail()? | detail()? << 8), text),
            252 => (Size::Counted(detail()?), text),
            141 => (counted_up_to(detail()? | detail()? << 8), Kind::OtherText),
            140 => (Size::Counted(detail()?), Kind::OtherText),
            245 => (Size::Counted(detail()?), Kind::Json),
            // GEOMETRY, VECTOR
            255 => {
                (Size::Counted(detail()?), if is_mariadb { Kind::OtherText } else { Kind::Other })
            }
            242 => (Size::Counted(detail()?), Kind::OtherText),
            254 => match (detail()?, detail()?) {
                (247, bytes) => (Size::Fixed(bytes), Kind::Enum),
                (248, bytes) => (Size::Fixed(bytes), Kind::Set),
                // CHAR keeps two bits of its length, inverted, in its type.
                (code, low) => {
                    let padded_bytes = (!code & 0x30) << 4 | low;
                    (counted_up_to(padded_bytes), Kind::Text { padded_bytes })
                }
            },
            _ => {
                return Err(FollowError::unreadable(format!(
                    "a column has the unknown type {code}"
                )));
            }
        };
        Ok(Self {
            name: Vec::new(),
            size,
            kind,
            is_unsigned: false,
            collation: 0,
            labels: Vec::new(),
        })
    }

    pub fn is_json(&self) -> bool {
        self.kind == Kind::Json
    }

    #[inline]
    pub fn take_value<'a>(&self, row: &mut &'a [u8]) -> Result<&'a [u8], FollowError> {
        let count = match self.size {
            Size::Fixed(count) => count,
            Size::Counted(bytes) => row.try_get_uint_le(bytes.min(8))? as usize,
        };
        take(row, count)
    }

    /// Writes a value as a SELECT would show it in UTF-8. `None` if a template cannot use it.
    pub fn write_text(
        &self,
        mut value: &[u8],
        charsets: &Charsets,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        let bytes = value.len();
        let text = match self.kind {
            Kind::Integer if self.is_unsigned => {
                return write!(out, "{}", value.get_uint_le(bytes)).ok();
            }
            Kind::Integer => {
                let spare_bits = 64 - 8 * bytes;
                return write!(
                    out,
                    "{}",
                    (value.get_uint_le(bytes) << spare_bits) as i64 >> spare_bits
                )
                .ok();
            }
            Kind::Year => {
                let year = packed::big_endian(value);
                return write!(out, "{:04}", if year == 0 { 0 } else { 1900 + year }).ok();
            }
            Kind::Bits => return write!(out, "{}", packed::big_endian(value)).ok(),
            Kind::Decimal(digits) => return packed::write_decimal(value, digits, out),
            Kind::Date => return packed::write_date(value, out),
            Kind::Timestamp(digits) => return packed::write_timestamp(value, digits, out),
            Kind::Datetime(digits) => return packed::write_datetime(value, digits, out),
            Kind::Time(digits) => return packed::write_time(value, digits, out),
            Kind::Enum => match (value.try_get_uint_le(bytes.min(8)).ok()? as usize).checked_sub(1)
            {
                Some(index) => self.labels.get(index)?,
                None => &[][..],
            },
            Kind::Text { padded_bytes } if self.collation == BINARY_COLLATION => {
                out.extend(
                    value.iter().chain(std::iter::repeat_n(&0, padded_bytes.saturating_sub(bytes))),
                );
                return Some(());
            }
            Kind::Text { .. } => value,
            _ => return None,
        };
        let encoding = if UNLISTED_UTF8.contains(&self.collation) {
            UTF_8
        } else {
            charsets.get(&self.collation)?
        };
        out.extend_from_slice(encoding.decode_without_bom_handling(text).0.as_bytes());
        Some(())
    }
}
