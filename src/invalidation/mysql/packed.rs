//! Dates, times and decimals as a row event packs them, written as a SELECT shows them.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

const DIGITS_IN_GROUP: usize = 9;

pub fn write_date(value: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let date = value.iter().rev().fold(0, |date, &byte| date << 8 | u64::from(byte));
    write!(out, "{:04}-{:02}-{:02}", date >> 9, date >> 5 & 15, date & 31).ok()
}

pub fn write_datetime(value: &[u8], digits: usize, out: &mut Vec<u8>) -> Option<()> {
    let (whole, fraction) = value.split_at_checked(5)?;
    let whole = big_endian(whole);
    let (months, day) = (whole >> 22 & 0x1_ffff, whole >> 17 & 31);
    write!(out, "{:04}-{:02}-{day:02} ", months / 13, months % 13).ok()?;
    write_clock(whole & 0x1_ffff, out)?;
    write_fraction(big_endian(fraction), digits, out)
}

/// Writes the time in UTC.
pub fn write_timestamp(value: &[u8], digits: usize, out: &mut Vec<u8>) -> Option<()> {
    let (seconds, fraction) = value.split_at_checked(4)?;
    let text = match big_endian(seconds) {
        0 => "0000-00-00T00:00:00Z".into(),
        seconds => humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(seconds)).to_string(),
    };
    out.extend(text.replace('T', " ").trim_end_matches('Z').bytes());
    write_fraction(big_endian(fraction), digits, out)
}

/// A TIME is one signed number, with its fraction at the low end, offset by half its range.
pub fn write_time(value: &[u8], digits: usize, out: &mut Vec<u8>) -> Option<()> {
    let fraction_bits = 8 * value.len().checked_sub(3).filter(|&bytes| bytes <= 3)?;
    let time = big_endian(value) as i64 - (0x80_0000 << fraction_bits);
    out.extend((time < 0).then_some(b'-'));
    write_clock(time.unsigned_abs() >> fraction_bits, out)?;
    write_fraction(time.unsigned_abs() & ((1 << fraction_bits) - 1), digits, out)
}

pub fn decimal_bytes(digits: usize) -> usize {
    digits / DIGITS_IN_GROUP * 4 + (digits % DIGITS_IN_GROUP).div_ceil(2)
}

/// Groups of nine digits run outward from the point. The first bit is set unless the number is
/// negative, and then all bits are inverted.
pub fn write_decimal(value: &[u8], [whole, fraction]: [usize; 2], out: &mut Vec<u8>) -> Option<()> {
    let is_negative = value.first()? & 0x80 == 0;
    let mut bytes: Vec<_> =
        value.iter().map(|&byte| if is_negative { !byte } else { byte }).collect();
    bytes[0] &= 0x7f;
    let full = |digits: usize| std::iter::repeat_n(DIGITS_IN_GROUP, digits / DIGITS_IN_GROUP);
    let groups = [whole % DIGITS_IN_GROUP].into_iter().chain(full(whole)).chain(full(fraction));
    let (mut rest, mut text) = (&bytes[..], String::new());
    for digits in groups.chain([fraction % DIGITS_IN_GROUP]).filter(|&digits| digits > 0) {
        text += &format!("{:0digits$}", big_endian(rest.split_off(..decimal_bytes(digits))?));
    }
    let (whole, fraction) = text.split_at_checked(whole)?;
    let (sign, point) =
        (if is_negative { "-" } else { "" }, if fraction.is_empty() { "" } else { "." });
    write!(out, "{sign}{:0>1}{point}{fraction}", whole.trim_start_matches('0')).ok()
}

pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn write_clock(clock: u64, out: &mut Vec<u8>) -> Option<()> {
    write!(out, "{:02}:{:02}:{:02}", clock >> 12, clock >> 6 & 63, clock & 63).ok()
}

/// A fraction is stored with an even count of digits.
fn write_fraction(fraction: u64, digits: usize, out: &mut Vec<u8>) -> Option<()> {
    match digits {
        0 => Some(()),
        _ => write!(out, ".{:0digits$}", fraction / if digits % 2 == 1 { 10 } else { 1 }).ok(),
    }
}
