//! Cuts SQL into words, names, strings and symbols. It is no parser, and fails on nothing.

use std::borrow::Cow;

use memchr::memmem;

/// One piece of an SQL statement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword, a number, or a name with no quotes.
    Word(&'a [u8]),
    /// A name in backticks or double quotes.
    Name(Cow<'a, [u8]>),
    /// A string in single quotes, with its escapes as they are written.
    Text(&'a [u8]),
    Symbol(u8),
}

impl Token<'_> {
    pub fn is(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword.as_bytes()))
    }

    pub fn is_any(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is(keyword))
    }

    pub fn name(&self) -> Option<&[u8]> {
        match self {
            Self::Word(name) => Some(name),
            Self::Name(name) => Some(name),
            Self::Text(_) | Self::Symbol(_) => None,
        }
    }

    pub fn names(&self, name: &str) -> bool {
        self.name().is_some_and(|own| own.eq_ignore_ascii_case(name.as_bytes()))
    }
}

pub fn tokenize(mut text: &[u8]) -> Vec<Token<'_>> {
    let is_letter =
        |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..);
    let mut tokens = Vec::new();
    loop {
        while take_comment(&mut text).is_some() {}
        let length = match text {
            [] => return tokens,
            // The server runs what is in such a comment.
            [b'/', b'*', rest @ ..] => {
                2 + rest.iter().take_while(|byte| matches!(byte, b'M' | b'!' | b'0'..=b'9')).count()
            }
            [b'*', b'/', ..] => 2,
            &[quote @ (b'\'' | b'"' | b'`'), ref rest @ ..] => {
                let inside = &rest[..closing(rest, quote)];
                tokens.push(match quote {
                    b'\'' => Token::Text(inside),
                    _ => Token::Name(undoubled(inside, quote)),
                });
                text.len().min(inside.len() + 2)
            }
            [first, ..] if is_letter(first) => {
                let length = text.iter().take_while(|byte| is_letter(byte)).count();
                tokens.push(Token::Word(&text[..length]));
                length
            }
            &[symbol, ..] => {
                tokens.push(Token::Symbol(symbol));
                1
            }
        };
        text = &text[length..];
    }
}

/// Takes any white space, and then a comment. One to the end of the line is given as empty.
pub fn take_comment<'a>(text: &mut &'a [u8]) -> Option<&'a [u8]> {
    *text = text.trim_ascii_start();
    match *text {
        [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..] => None,
        [b'/', b'*', rest @ ..] => {
            let end = memmem::find(rest, b"*/")?;
            *text = &rest[end + 2..];
            Some(&rest[..end])
        }
        [b'#', rest @ ..] | [b'-', b'-', 0..=b' ', rest @ ..] => {
            let rest = if text.starts_with(b"--\n") { &text[2..] } else { rest };
            *text = &rest[memchr::memchr(b'\n', rest).unwrap_or(rest.len())..];
            Some(&[])
        }
        _ => None,
    }
}

/// Takes these keywords off the front if all are there, and returns whether they were.
pub fn take_keywords(tokens: &mut &[Token], keywords: &[&str]) -> bool {
    let are_there = tokens.len() >= keywords.len()
        && tokens.iter().zip(keywords).all(|(token, keyword)| token.is(keyword));
    if are_there {
        *tokens = &tokens[keywords.len()..];
    }
    are_there
}

/// Takes a list in parentheses off the front, and gives what is inside.
pub fn take_parenthesized<'t, 'a>(tokens: &mut &'t [Token<'a>]) -> Option<&'t [Token<'a>]> {
    let rest = tokens.strip_prefix(&[Token::Symbol(b'(')])?;
    let inside = split_outside_parentheses(rest, |token| *token == Token::Symbol(b')')).next()?;
    *tokens = rest.get(inside.len() + 1..).unwrap_or_default();
    Some(inside)
}

pub fn split_outside_parentheses<'t, 'a>(
    tokens: &'t [Token<'a>],
    is_separator: impl Fn(&Token) -> bool,
) -> impl Iterator<Item = &'t [Token<'a>]> {
    let mut depth = 0_usize;
    tokens.split(move |token| {
        let separates = depth == 0 && is_separator(token);
        match token {
            Token::Symbol(b'(') => depth += 1,
            Token::Symbol(b')') => depth = depth.saturating_sub(1),
            _ => {}
        }
        separates
    })
}

/// The name in backticks, safe to put in a statement.
pub fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn closing(text: &[u8], quote: u8) -> usize {
    let mut index = 0;
    loop {
        index += match text.get(index..).unwrap_or_default() {
            [first, second, ..] if [*first, *second] == [quote; 2] => 2,
            [b'\\', ..] if quote != b'`' => 2,
            [first, ..] if *first != quote => 1,
            _ => return index.min(text.len()),
        };
    }
}

fn undoubled(name: &[u8], quote: u8) -> Cow<'_, [u8]> {
    if !name.contains(&quote) {
        return name.into();
    }
    let mut is_second = false;
    let is_kept = |&byte: &u8| {
        is_second = byte == quote && !is_second;
        byte != quote || is_second
    };
    name.iter().copied().filter(is_kept).collect()
}
