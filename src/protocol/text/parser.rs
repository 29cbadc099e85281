//! Cuts a stream into lines, keys and data blocks.

use arrayvec::ArrayVec;
use memchr::{memchr, memchr2, memrchr};

use super::line::{self, EachKey};
use crate::protocol::command::{Command, Exptime, Fetch, StoreCommand, StoreMode};
use crate::protocol::parser_state::ParserState;
use crate::protocol::reply::Failure;
use crate::protocol::request::{Form, ItemLimit, MAX_KEY_BYTES, Request};
use crate::protocol::tokens::{LINE_END, Line, find_separator, leading_number};

/// A longer line that is not a get ends the connection.
const MAX_LINE_BYTES: usize = 2048;
/// A get up to this long is checked whole before any key is looked up. A longer
/// one is answered as it arrives, so a get of any length needs little memory.
const CHECKED_GET_BYTES: usize = 64 << 10;
/// The keys of a get must end within this, because a client may write them all before it reads.
pub const MAX_GET_BYTES: usize = 32 << 20;

/// The parser of one connection's text and meta requests.
#[derive(Clone, Copy, Debug)]
pub struct Parser {
    state: State,
    limit: ItemLimit,
    /// How much of the current get's keys has been consumed.
    get_bytes: u32,
}

#[derive(Clone, Copy, Debug)]
enum State {
    LineStart,
    /// Within a get.
    Keys(EachKey),
    /// Within the data block of a refused store.
    Skipping {
        bytes: usize,
    },
    /// Within a get that is too long, and has yet to be refused.
    Overlong,
    /// Within what is left of that get.
    SkippingLine,
    /// After an error that leaves no way to find the next request.
    Lost,
}

struct Step<'a> {
    consumed: usize,
    request: Option<Request<'a>>,
}

impl<'a> Step<'a> {
    #[inline]
    fn with(consumed: usize, request: impl Into<Request<'a>>) -> Option<Self> {
        Some(Self { consumed, request: Some(request.into()) })
    }

    fn skip(consumed: usize) -> Option<Self> {
        (consumed > 0).then_some(Self { consumed, request: None })
    }
}

impl Parser {
    pub fn new(limit: ItemLimit) -> Self {
        Self { state: State::LineStart, limit, get_bytes: 0 }
    }

    pub fn state(&self) -> ParserState {
        match self.state {
            State::LineStart => ParserState::Text { skipping_bytes: 0 },
            State::Skipping { bytes } => ParserState::Text { skipping_bytes: bytes },
            State::Keys(EachKey { command: Command::Get(Fetch { touch, .. }), with_cas }) => {
                ParserState::InGet { leases: false, with_cas, touch }
            }
            // The saved form has no `metaget`, so a takeover in the middle of one closes it.
            State::Keys(EachKey { command: Command::Inspect, .. }) => ParserState::Lost,
            State::Keys(_) => ParserState::InGet { leases: true, with_cas: false, touch: None },
            State::Overlong | State::SkippingLine | State::Lost => ParserState::Lost,
        }
    }

    pub fn at(saved: ParserState, limit: ItemLimit) -> Self {
        let mut parser = Self { state: State::Lost, limit, get_bytes: 0 };
        match saved {
            ParserState::Text { skipping_bytes } => parser.skip(skipping_bytes),
            ParserState::InGet { leases, with_cas, touch } => {
                let get = Command::Get(Fetch { touch, ..Fetch::PLAIN });
                let command = if leases { Command::LeaseGet } else { get };
                parser.state = State::Keys(EachKey { command, with_cas });
            }
            ParserState::Start | ParserState::Binary { .. } | ParserState::Lost => {}
        }
        parser
    }

    /// The whole length of the store at the start of `input`, once its line has arrived.
    pub fn store_bytes(&self, input: &[u8]) -> Option<usize> {
        let State::LineStart = self.state else { return None };
        let newline = memchr(b'\n', &input[..input.len().min(MAX_LINE_BYTES + 1)])?;
        match line::parse(without_return(&input[..newline])) {
            Line::Store { data_bytes, .. } => Some(newline + 1 + data_bytes + LINE_END.len()),
            _ => None,
        }
    }

    /// Within a get, how many more bytes its keys may take.
    pub fn room_in_get(&self) -> Option<usize> {
        let room = MAX_GET_BYTES.saturating_sub(self.get_bytes as usize);
        matches!(self.state, State::Keys(_)).then_some(room)
    }

    #[inline]
    pub fn is_at_line_start(&self) -> bool {
        matches!(self.state, State::LineStart)
    }

    /// Has the current get refused next, in place of its remaining keys.
    pub fn refuse_get(&mut self) {
        self.state = State::Overlong;
    }

    /// Has the unfinished get at the start of `input` answered as it arrives, however short it is.
    /// Returns how many bytes that consumes.
    pub fn stream_get(&mut self, input: &[u8]) -> Option<usize> {
        let State::LineStart = self.state else { return None };
        let (each, keys_at) = line::get_prefix(input).filter(|(each, _)| each.command.is_read())?;
        (self.state, self.get_bytes) = (State::Keys(each), 0);
        Some(keys_at)
    }

    #[inline]
    pub fn next_request<'a>(&mut self, input: &mut &'a [u8]) -> Option<Request<'a>> {
        loop {
            let step = self.step(input)?;
            *input = &input[step.consumed..];
            if step.request.is_some() {
                return step.request;
            }
        }
    }

    /// A short cut for the commonest line: a whole `get` with single spaces,
    /// which fits in the window. Anything else is left as it was.
    #[inline]
    pub fn take_plain_get<'a, const SIZE: usize>(
        &self,
        window: &mut ArrayVec<Request<'a>, SIZE>,
        input: &mut &'a [u8],
    ) -> bool {
        let (State::LineStart, Some(mut rest)) = (&self.state, input.strip_prefix(b"get ")) else {
            return false;
        };
        let start = window.len();
        while window.remaining_capacity() >= 2
            && let Some(end @ 1..=MAX_KEY_BYTES) = find_separator(rest)
        {
            window.push(Request::keyed(Command::GET, &rest[..end]));
            match &rest[end..] {
                [b' ', more @ ..] => rest = more,
                [b'\r', b'\n', more @ ..] => {
                    window.push(Command::EndOfGet.into());
                    *input = more;
                    return true;
                }
                _ => break,
            }
        }
        window.truncate(start);
        false
    }

    /// The same for a whole `set` that expects its reply.
    #[inline]
    pub fn take_plain_set<'a>(&self, input: &mut &'a [u8]) -> Option<Request<'a>> {
        let rest = input.strip_prefix(b"set ").filter(|_| self.is_at_line_start())?;
        let (key, rest) = rest.split_at(find_separator(rest)?);
        let (flags, rest) = leading_number(rest.strip_prefix(b" ")?)?;
        let (time, rest) = leading_number(rest.strip_prefix(b" ")?)?;
        let (length, rest) = leading_number(rest.strip_prefix(b" ")?)?;
        let (value, rest) = rest.strip_prefix(LINE_END)?.split_at_checked(length as usize)?;
        if !(1..=MAX_KEY_BYTES).contains(&key.len())
            || length > self.limit.max_value_bytes(key, flags)
        {
            return None;
        }
        *input = rest.strip_prefix(LINE_END)?;
        let store = StoreCommand::new(StoreMode::Set, flags, Exptime::new(time.into()), None);
        Some(Request { value, ..Request::keyed(Command::Store(store), key) })
    }

    #[inline]
    fn step<'a>(&mut self, input: &'a [u8]) -> Option<Step<'a>> {
        match self.state {
            State::Keys(each) => self.key(each, input, 0),
            State::LineStart => self.line(input),
            State::Skipping { bytes } => {
                let skipped = bytes.min(input.len());
                self.skip(bytes - skipped);
                Step::skip(skipped)
            }
            State::Overlong => {
                self.state = State::SkippingLine;
                Step::with(0, Failure::GetTooLong)
            }
            State::SkippingLine => {
                let newline = memchr(b'\n', input).inspect(|_| self.state = State::LineStart);
                Step::skip(newline.map_or(input.len(), |newline| newline + 1))
            }
            State::Lost => Step::with(0, Command::Abandon("a key is too long")),
        }
    }

    #[inline]
    fn line<'a>(&mut self, input: &'a [u8]) -> Option<Step<'a>> {
        let window = &input[..input.len().min(CHECKED_GET_BYTES)];
        let Some(newline) = memchr(b'\n', window) else {
            return self.unfinished_line(input);
        };
        let text = without_return(&input[..newline]);
        let consumed = newline + 1;
        if let Some((each, keys_at)) = line::get_prefix(text) {
            let keys = &text[keys_at..];
            return match each.command {
                _ if is_blank(keys) => Step::with(consumed, Failure::BadFormat),
                Command::Fail(failure) => Step::with(consumed, failure),
                _ if has_long_key(keys) => Step::with(consumed, Failure::BadFormat),
                _ => {
                    (self.state, self.get_bytes) = (State::Keys(each), 0);
                    self.key(each, input, keys_at)
                }
            };
        }
        if newline > MAX_LINE_BYTES {
            return Step::with(0, Command::Abandon("a line is too long"));
        }
        match line::parse(text) {
            Line::Whole(request) => Step::with(consumed, request),
            Line::Refused { request, data_bytes } => {
                self.skip(data_bytes + LINE_END.len());
                Step::with(consumed, request)
            }
            Line::Store { request, data_bytes } => self.data(request, input, consumed, data_bytes),
        }
    }

    #[cold]
    fn unfinished_line<'a>(&mut self, input: &'a [u8]) -> Option<Step<'a>> {
        if input.len() <= MAX_LINE_BYTES {
            return None;
        }
        if input.len() < CHECKED_GET_BYTES && line::get_prefix(input).is_some() {
            return None;
        }
        match self.stream_get(input) {
            Some(keys_at) => Step::skip(keys_at),
            None => Step::with(0, Command::Abandon("a line is too long")),
        }
    }

    /// The next key of a get, or its end.
    #[inline]
    fn key<'a>(&mut self, each: EachKey, input: &'a [u8], from: usize) -> Option<Step<'a>> {
        let start = from + input[from..].iter().take_while(|&&byte| byte == b' ').count();
        let rest = &input[start..];
        let get_bytes = self.get_bytes as usize + (start - from);
        if get_bytes > MAX_GET_BYTES {
            self.state = State::SkippingLine;
            return Step::with(start, Failure::GetTooLong);
        }
        self.get_bytes = get_bytes as u32;
        let (key, ends_line) = match memchr2(b' ', b'\n', rest) {
            Some(end) if rest[end] == b'\n' => (without_return(&rest[..end]), Some(end)),
            Some(end) => (&rest[..end], None),
            None if without_return(rest).len() <= MAX_KEY_BYTES => return Step::skip(start),
            None => (rest, None),
        };
        match (key.len(), ends_line) {
            (0, Some(newline)) => {
                self.state = State::LineStart;
                Step::with(start + newline + 1, Command::EndOfGet)
            }
            (..=MAX_KEY_BYTES, _) => {
                self.get_bytes += key.len() as u32;
                let form = Form::Text { quiet: false, with_cas: each.with_cas };
                Step::with(start + key.len(), Request::keyed(each.command, key).in_form(form))
            }
            _ => {
                self.state = State::Lost;
                Step::with(start, Failure::BadFormat)
            }
        }
    }

    #[inline]
    fn data<'a>(
        &mut self,
        mut request: Request<'a>,
        input: &'a [u8],
        start: usize,
        bytes: usize,
    ) -> Option<Step<'a>> {
        if self.limit.refuses(&mut request, bytes) {
            self.skip(bytes + LINE_END.len());
            return Step::with(start, request);
        }
        let block = input[start..].get(..bytes + LINE_END.len())?;
        match block.strip_suffix(LINE_END) {
            Some(value) => request.value = value,
            None => {
                let form = Form::text(request.form == Form::UNANSWERED);
                request = Request::from(Failure::BadDataChunk).in_form(form);
            }
        }
        Step::with(start + block.len(), request)
    }

    fn skip(&mut self, bytes: usize) {
        self.state = if bytes == 0 { State::LineStart } else { State::Skipping { bytes } };
    }
}

#[inline]
fn without_return(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

#[inline]
fn is_blank(text: &[u8]) -> bool {
    text.iter().all(|&byte| byte == b' ')
}

/// Looks at about one byte in ten of a typical multiget.
#[inline]
fn has_long_key(mut keys: &[u8]) -> bool {
    while let Some(window) = keys.get(..=MAX_KEY_BYTES) {
        match memrchr(b' ', window) {
            Some(space) => keys = &keys[space + 1..],
            None => return true,
        }
    }
    false
}
