//! Single sessions, with no worker and no driver.

use super::node::{MAX_ITEM_BYTES, STARTED_AT, engine_parts};
use crate::io::{StreamId, Waker};
use crate::server::engine::{Cache, Engine, Pause, Session};
use crate::server::mailbox::{ClientId, CoreId, ReplyTo};
use crate::store::{Config, Store};

const MAX_OUTPUT_BYTES: usize = 1000;

fn engine() -> Engine {
    let store = Store::create(Config { memory_bytes: 4 << 20, ..Config::default() }).unwrap();
    Engine::new(engine_parts(store, &Waker::new().unwrap()), CoreId(0), STARTED_AT).unwrap()
}

fn session(engine: &Engine) -> Session<Cache> {
    Session::new(ReplyTo::Client(ClientId::Connection(StreamId(0))), (), MAX_OUTPUT_BYTES, engine)
}

/// `|` stands for the end of a line.
fn ask(session: &mut Session<Cache>, requests: &str, engine: &mut Engine) -> String {
    session.receive(requests.replace('|', "\r\n").as_bytes(), &mut Cache, engine);
    session.resume(&mut Cache, engine);
    let output = session.take_output(engine).unwrap_or_default().into_vec();
    session.output_was_sent(true);
    String::from_utf8(output).unwrap().replace("\r\n", "|")
}

#[test]
fn a_guarded_fill_is_dropped_after_another_sessions_delete_even_across_a_snapshot() {
    let engine = &mut engine();
    let (mut reader, mut writer, mut restored) =
        (session(engine), session(engine), session(engine));
    assert_eq!(ask(&mut reader, "get guarded:1|set guarded:1 0 0 3|o", engine), "END|");
    assert_eq!(ask(&mut writer, "delete guarded:1|", engine), "NOT_FOUND|");
    restored.restore(reader.into_snapshot(&mut Cache, engine), engine);
    assert_eq!(ask(&mut restored, "ld|get guarded:1|", engine), "STORED|END|");
}

#[test]
fn a_get_sees_the_use_that_an_earlier_get_of_its_window_has_made() {
    let engine = &mut engine();
    let session = &mut session(engine);
    assert_eq!(ask(session, "set k 0 0 1|x|", engine), "STORED|");
    assert_eq!(ask(session, "mg k h|mg k h|delete k|mg k h|", engine), "HD h0|HD h1|DELETED|EN|");
}

#[test]
fn a_paused_session_whose_input_does_not_stop_is_closed() {
    let engine = &mut engine();
    let (mut session, requests) = (session(engine), "version\r\n".repeat(10_000));
    let mut most_bytes = 0;
    for _ in 0..200 {
        session.receive(requests.as_bytes(), &mut Cache, engine);
        most_bytes = most_bytes.max(session.buffered_input_bytes());
    }
    assert_eq!((session.pause(), session.buffered_input_bytes()), (Some(Pause::Finished), 0));
    assert!((8 << 20..(9 << 20) + MAX_ITEM_BYTES).contains(&most_bytes));
}
