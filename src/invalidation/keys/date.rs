//! The `date(FORMAT)` filter, which spells a date or a timestamp as `strftime` would.

use std::time::UNIX_EPOCH;

const DIRECTIVES: &str = "YymdHMSfs%";
const MIDNIGHT: &str = "00:00:00";

/// A format whose directives are all known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DateFormat(String);

impl DateFormat {
    pub fn parse(format: &str) -> Result<Self, String> {
        let mut characters = format.chars();
        while characters.any(|character| character == '%') {
            if !characters.next().is_some_and(|directive| DIRECTIVES.contains(directive)) {
                return Err(
                    "has a % in date() that is not one of %Y %y %m %d %H %M %S %f %s %%".into()
                );
            }
        }
        Ok(Self(format.into()))
    }

    /// `value` is as a database shows it in UTC. `None` if it is no date, such as `infinity`.
    pub fn apply(&self, value: &str) -> Option<String> {
        let value = value.strip_suffix("+00").unwrap_or(value);
        let (date, time) = value.split_once(' ').unwrap_or((value, MIDNIGHT));
        let (time, fraction) = time.split_once('.').unwrap_or((time, ""));
        let is_fraction = fraction.len() <= 6 && fraction.bytes().all(|it| it.is_ascii_digit());
        if !has_shape(date, "0000-00-00") || !has_shape(time, MIDNIGHT) || !is_fraction {
            return None;
        }
        let (mut text, mut characters) = (String::new(), self.0.chars());
        while let Some(character) = characters.next() {
            if character != '%' {
                text.push(character);
                continue;
            }
            match characters.next()? {
                'Y' => text += &date[..4],
                'y' => text += &date[2..4],
                'm' => text += &date[5..7],
                'd' => text += &date[8..],
                'H' => text += &time[..2],
                'M' => text += &time[3..5],
                'S' => text += &time[6..],
                'f' => text += &format!("{fraction:0<6}"),
                's' => {
                    let moment = humantime::parse_rfc3339(&format!("{date}T{time}Z")).ok()?;
                    text += &moment.duration_since(UNIX_EPOCH).ok()?.as_secs().to_string();
                }
                other => text.push(other),
            }
        }
        Some(text)
    }
}

/// Whether the text has a digit wherever `shape` has a zero, and is otherwise the same.
fn has_shape(text: &str, shape: &str) -> bool {
    text.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte }).eq(shape.bytes())
}
