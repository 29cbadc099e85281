//! Replies as text.

use super::{listing, short_hit};
use crate::protocol::command::{Command, Dump, Listing};
use crate::protocol::reply::{Hit, Reply};
use crate::protocol::request::Request;
use crate::protocol::tokens::{LINE_END, write_data, write_line, write_number};
use crate::protocol::{HOT_MISS_TOKEN, MEMCACHED_VERSION};

#[inline]
pub fn encode(request: &Request, with_cas: bool, reply: &Reply, out: &mut Vec<u8>) {
    match reply {
        Reply::Hit(hit) => encode_hit(request.key, with_cas, hit, out),
        Reply::Miss => {}
        Reply::End if matches!(request.command, Command::EndOfGet) => {
            out.extend_from_slice(b"END\r\n");
        }
        Reply::Stored { .. } => out.extend_from_slice(b"STORED\r\n"),
        _ => encode_other(request, reply, out),
    }
}

#[inline]
fn encode_hit(key: &[u8], with_cas: bool, hit: &Hit, out: &mut Vec<u8>) {
    let mut room = [0; _];
    if !with_cas && let Some(bytes) = short_hit::write(key, hit, &mut room) {
        return out.extend_from_slice(&room[..bytes]);
    }
    out.extend_from_slice(b"VALUE ");
    out.extend_from_slice(key);
    write_number(b" ", hit.flags, out);
    write_number(b" ", hit.value_bytes(), out);
    if with_cas {
        write_number(b" ", hit.cas, out);
    }
    write_data(hit.value, out);
}

fn encode_other(request: &Request, reply: &Reply, out: &mut Vec<u8>) {
    let listing = match request.command {
        Command::Dump(Dump { listing, .. }) => Some(listing),
        _ => None,
    };
    match *reply {
        Reply::Hit(_) | Reply::Miss | Reply::Stored { .. } => {}
        Reply::LeaseMiss { token, stale_value, flags } => {
            out.extend_from_slice(b"LVALUE ");
            out.extend_from_slice(request.key);
            write_number(b" ", token.unwrap_or(HOT_MISS_TOKEN), out);
            write_number(b" ", flags, out);
            write_number(b" ", stale_value.len(), out);
            write_data(stale_value, out);
        }
        Reply::End if listing == Some(Listing::Gets) => write_line(&["EN"], out),
        Reply::End => write_line(&["END"], out),
        Reply::NotStored => write_line(&["NOT_STORED"], out),
        Reply::Exists => write_line(&["EXISTS"], out),
        Reply::NotFound => write_line(&["NOT_FOUND"], out),
        Reply::Deleted => write_line(&["DELETED"], out),
        Reply::Touched(_) => write_line(&["TOUCHED"], out),
        Reply::Number(number, _) => write_line(&[itoa::Buffer::new().format(number)], out),
        Reply::Ok if matches!(request.command, Command::Quit) => {}
        Reply::Ok => write_line(&["OK"], out),
        Reply::Reset => write_line(&["RESET"], out),
        Reply::Version => write_line(&["VERSION ", MEMCACHED_VERSION], out),
        Reply::Stat { name, value } => write_line(&["STAT ", name, " ", value], out),
        Reply::Detail(lines) => write_line(&[lines, "END"], out),
        Reply::Listed(item) if request.command == Command::Inspect => {
            out.extend_from_slice(b"META ");
            out.extend_from_slice(request.key);
            write_number(b" age: unknown; exptime: ", item.expires.unwrap_or(0), out);
            write_line(&["; from: unknown; is_transient: 0"], out);
        }
        Reply::Listed(item) => out.extend(listing::line(listing, &item).as_bytes()),
        Reply::Explained(json) => out.extend([b"WHY ", json, LINE_END].concat()),
        Reply::Failed(failure) => write_line(&[failure.line()], out),
        Reply::Error(line) => out.extend([line, LINE_END].concat()),
    }
}
