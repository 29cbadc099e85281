//! The syntax inside strings: `@name(arguments)`, `%name%`, and `\` before a literal character.

use super::error::{Error, Result, shortened};

const MAX_ARGUMENTS: usize = 1000;

/// Parts `name(a, b)` into its name and arguments, which keep their escapes. `name` has no
/// argument, and `name()` has an empty one.
pub fn split_call(call: &str) -> Result<(&str, Vec<&str>)> {
    let Some((open, _)) = unescaped(call).find(|&(_, byte)| byte == b'(') else {
        return Ok((call, Vec::new()));
    };
    let unmatched = || Error::new(format!("the brackets of \"@{}\" do not match", shortened(call)));
    let list = call[open + 1..].strip_suffix(')').ok_or_else(unmatched)?;
    let (mut arguments, mut start, mut depth) = (Vec::new(), 0, 0_usize);
    for (at, byte) in unescaped(list) {
        match byte {
            b'(' => depth += 1,
            b')' => depth = depth.saturating_sub(1),
            b',' if depth > 0 => {}
            b',' if arguments.len() + 1 == MAX_ARGUMENTS => {
                return Err(Error::limit(format!("a call has over {MAX_ARGUMENTS} arguments")));
            }
            b',' => {
                arguments.push(trim(&list[start..at]));
                start = at + 1;
            }
            _ => {}
        }
    }
    // mcrouter minds an open bracket only when it hides a comma.
    if depth > 0 && unescaped(&list[start..]).any(|(_, byte)| byte == b',') {
        return Err(unmatched());
    }
    arguments.push(trim(&list[start..]));
    Ok((&call[..open], arguments))
}

/// Appends what comes before the next `%` to `output`, without its escapes. Returns what follows
/// the `%`, if there is one.
pub fn take_until_percent<'t>(text: &'t str, output: &mut String) -> Option<&'t str> {
    let mut letters = text.chars();
    loop {
        match letters.next()? {
            '%' => return Some(letters.as_str()),
            '\\' => output.push(letters.next()?),
            letter => output.push(letter),
        }
    }
}

/// The bytes that no backslash protects, with their offsets.
fn unescaped(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let mut is_escaped = false;
    text.bytes().enumerate().filter(move |&(_, byte)| {
        let was_escaped = is_escaped;
        is_escaped = !was_escaped && byte == b'\\';
        !was_escaped
    })
}

/// Keeps a last space that is escaped.
fn trim(argument: &str) -> &str {
    let argument = argument.trim_ascii_start();
    let bare = argument.trim_ascii_end();
    let backslashes = bare.len() - bare.trim_end_matches('\\').len();
    &argument[..argument.len().min(bare.len() + backslashes % 2)]
}
