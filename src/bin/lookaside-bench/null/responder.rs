//! The null server's replies.

use lookaside::protocol::{Command, Failure, ItemLimit, Parser, Protocols, Reply, encode};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::data::{Data, Id};
use crate::workload::Workload;

const LIMIT: ItemLimit = ItemLimit { bytes: 1 << 30 };

pub struct Responder {
    data: Data,
    /// The reply to every get, if gets are not parsed.
    fixed_reply: Option<Vec<u8>>,
}

/// How one connection is answered. Its first byte decides, so that `stats` works on a connection of
/// its own while no get is looked at.
#[derive(Default)]
pub enum Session {
    #[default]
    New,
    Fixed,
    Parsed {
        parser: Parser,
        input: Vec<u8>,
    },
}

impl Responder {
    /// Parses every request, and answers a get with its own keys.
    pub fn parsing(workload: &Workload) -> Self {
        Self { data: Data::new(workload.key_bytes, workload.sizes()), fixed_reply: None }
    }

    /// Only finds line ends, and copies one reply for each.
    pub fn fixed(workload: &Workload) -> Self {
        let Self { data, .. } = Self::parsing(workload);
        let mut hit = b"VALUE ".to_vec();
        data.write_key(Id::FIXED, &mut hit);
        hit.extend_from_slice(b" 0 ");
        data.write_block(Id::FIXED, &mut hit);
        let mut reply = hit.repeat(workload.multiget.get());
        reply.extend_from_slice(b"END\r\n");
        Self { data, fixed_reply: Some(reply) }
    }

    /// Returns whether the connection stays open.
    #[inline]
    pub fn on_stream(&self, session: &mut Session, bytes: &[u8], out: &mut Vec<u8>) -> bool {
        if let Session::New = session {
            *session = match self.fixed_reply_to(bytes) {
                Some(_) => Session::Fixed,
                None => Session::Parsed { parser: new_parser(), input: Vec::new() },
            };
        }
        if let Session::Parsed { parser, input } = session {
            input.extend_from_slice(bytes);
            let consumed = answer(parser, input, &self.data, out);
            input.drain(..consumed.unwrap_or(0));
            return consumed.is_some();
        }
        repeat(self.fixed_reply.as_deref().unwrap_or_default(), count_lines(bytes), out);
        true
    }

    /// The reply, which is built in `scratch` unless it is at hand.
    #[inline]
    pub fn on_datagram<'a>(&'a self, payload: &[u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        scratch.clear();
        match self.fixed_reply_to(payload).map(|reply| (reply, count_lines(payload))) {
            Some((reply, 1)) => return reply,
            Some((reply, lines)) => repeat(reply, lines, scratch),
            None => _ = answer(&mut new_parser(), payload, &self.data, scratch),
        }
        scratch
    }

    fn fixed_reply_to(&self, first_bytes: &[u8]) -> Option<&[u8]> {
        self.fixed_reply.as_deref().filter(|_| first_bytes.starts_with(b"g"))
    }
}

fn new_parser() -> Parser {
    Parser::new(Protocols::Text, LIMIT)
}

#[inline]
fn count_lines(bytes: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', bytes).count()
}

#[inline]
fn repeat(reply: &[u8], times: usize, out: &mut Vec<u8>) {
    for _ in 0..times {
        out.extend_from_slice(reply);
    }
}

/// Returns how much of the input is used up, or `None` if the connection must close.
fn answer(parser: &mut Parser, input: &[u8], data: &Data, out: &mut Vec<u8>) -> Option<usize> {
    let mut rest = input;
    while let Some(request) = parser.next_request(&mut rest) {
        match request.command {
            Command::Get { .. } => {
                out.extend_from_slice(b"VALUE ");
                out.extend_from_slice(request.key);
                out.extend_from_slice(b" 0 ");
                data.write_block(request.key.last_chunk().map_or(Id::new(0), |&id| Id(id)), out);
            }
            Command::EndOfGet => encode(&request, &Reply::End, out),
            Command::Store { .. } => {
                encode(&request, &Reply::Stored { cas: 0, value_bytes: 0 }, out)
            }
            Command::Stats(_) => {
                let usage = getrusage(UsageWho::RUSAGE_SELF).ok()?;
                for (name, time) in
                    [("rusage_user", usage.user_time()), ("rusage_system", usage.system_time())]
                {
                    let value = &format!("{:.6}", time.num_microseconds() as f64 / 1e6);
                    encode(&request, &Reply::Stat { name, value }, out);
                }
                encode(&request, &Reply::End, out);
            }
            Command::Quit | Command::Abandon(_) => return None,
            _ => encode(&request, &Reply::Failed(Failure::UnknownCommand), out),
        }
    }
    Some(input.len() - rest.len())
}
