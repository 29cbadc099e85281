use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

use crate::protocol::encode;
use crate::protocol::parser::{Parser, Protocols};
use crate::protocol::reply::Reply;
use crate::protocol::request::{ItemLimit, MAX_KEY_BYTES};

const LOOKASIDE: &str = "STAT version 1.6.45|STAT lookaside_version 1|END|";
const MEMCACHED: &str = "STAT pid 1|STAT version 1.6.18|END|";
const CLASSIC: &str = "STAT version 1.5.22 Ubuntu|END|";

fn bytes(text: &str) -> Vec<u8> {
    text.replace('|', "\r\n").into()
}

fn greeted(greeting: &str) -> Codec<usize> {
    let mut pipeline = Codec::default();
    assert_eq!(pipeline.take_output(Vec::new()).buffer, b"stats\r\n");
    pipeline.receive(&bytes(greeting), &mut |_, _| panic!("no request was made")).unwrap();
    pipeline
}

/// What a client asks, what the server is sent, what it answers, and what the client is told.
#[track_caller]
fn check(greeting: &str, asked: &str, sent: &str, answered: &str, told: &str) {
    let (asked, answered) = (bytes(asked), bytes(answered));
    let mut parser = Parser::new(Protocols::Any, ItemLimit { bytes: 1 << 20 });
    let mut input = &asked[..];
    let all: Vec<_> = std::iter::from_fn(|| parser.next_request(&mut input)).collect();
    let mut rooms = vec![[0; MAX_KEY_BYTES]; all.len()];
    let requests: Vec<_> = (all.into_iter().zip(&mut rooms))
        .filter(|(request, _)| request.command != Command::EndOfGet)
        .map(
            |(request, room)| {
                if request.has_encoded_key() { request.decoded(room) } else { request }
            },
        )
        .collect();
    for piece_bytes in [1, 7, 1000] {
        let mut pipeline = greeted(greeting);
        let mut replies = vec![Vec::new(); requests.len()];
        for (index, request) in requests.iter().enumerate() {
            if let Err(failure) = pipeline.push(request, index) {
                encode(request, &Reply::Failed(failure), &mut replies[index]);
            }
        }
        let mut output = pipeline.take_output(Vec::new()).buffer;
        for piece in answered.chunks(piece_bytes) {
            let sink = &mut |index: usize, reply: &Reply| {
                encode(&requests[index], reply, &mut replies[index])
            };
            pipeline.receive(piece, sink).unwrap();
        }
        output.extend(pipeline.take_output(Vec::new()).buffer);
        let shown = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap().replace("\r\n", "|");
        assert_eq!((shown(output), shown(replies.concat())), (sent.into(), told.into()));
        assert_eq!(pipeline.tags().count(), 0);
    }
}

#[test]
fn mcrouter_gets_single_gets_and_no_gat() {
    for version in ["41.0.0 mcrouter", "mcrouter 1.0"] {
        check(
            &format!(
                "STAT version {version}|STAT commandargs {{\n{}}}|STAT pid 1|END|",
                "x".repeat(9000)
            ),
            "get a b|gat 5 c|gat 5 d|",
            "get a|get b|get c|touch c 5|get d|touch d 5|",
            "SERVER_ERROR unavailable|VALUE b 0 0||END|VALUE c 0 1|x|END|TOUCHED|END|SERVER_ERROR timeout|",
            "SERVER_ERROR unavailable|VALUE b 0 0||VALUE c 0 1|x|SERVER_ERROR timeout|",
        );
    }
}

#[test]
fn only_a_server_that_answers_a_get_and_closes_on_stats_is_taken_for_twemproxy() {
    let after = |opening, answered: &str| {
        let mut codec = Codec::<usize>::new(opening, None);
        codec.receive(&bytes(answered), &mut |_, _| panic!("no request was made")).unwrap();
        (codec.dialect(), codec.next_opening())
    };
    assert_eq!(after(Opening::Stats, ""), (None, Some(Opening::GetThenStats)));
    assert_eq!(after(Opening::Stats, "STAT pid 1|"), (None, None));
    assert_eq!(after(Opening::GetThenStats, ""), (None, None));
    assert_eq!(after(Opening::GetThenStats, "END|"), (None, Some(Opening::Get)));
    let greeted = after(Opening::GetThenStats, &format!("END|{LOOKASIDE}"));
    assert_eq!(greeted, (Some(Dialect::Lookaside), None));
    assert_eq!(after(Opening::Get, "SERVER_ERROR down|"), (Some(Dialect::Twemproxy), None));
}

#[test]
fn gets_are_joined_but_never_across_a_write() {
    check(
        LOOKASIDE,
        "get a ab|get b|delete a|get a|gets c|",
        "get a ab b|delete a|get a|gets c|",
        "VALUE ab 1 2|xy|END|DELETED|END|VALUE c 0 1 9|z|END|",
        "VALUE ab 1 2|xy|DELETED|VALUE c 0 1 9|z|",
    );
}

#[test]
fn an_error_in_a_get_fails_the_keys_that_are_left() {
    check(
        LOOKASIDE,
        "get a b c|touch a 1|",
        "get a b c|touch a 1|",
        "VALUE a 0 1|x|SERVER_ERROR busy|TOUCHED|",
        "VALUE a 0 1|x|SERVER_ERROR busy|SERVER_ERROR busy|TOUCHED|",
    );
}

#[test]
fn quiet_requests_are_answered_by_the_server() {
    check(
        LOOKASIDE,
        "set a 1 2 1 noreply|x|mg b v q|",
        "set a 1 2 1|x|mg b v f c l h t|",
        "STORED|EN|",
        "",
    );
}

const SIGNATURE: &str = "lookaside placeholder 6f1c9b52e07d4a8";

#[test]
fn a_lease_on_memcached_is_a_placeholder() {
    let claim = format!("ms a 38 c ME F4294958765 T10|{SIGNATURE}.|mg a v f c l h t|");
    let placeholder = format!("VA 38 f4294958765 c7 t10|{SIGNATURE}.|");
    check(
        MEMCACHED,
        "lease-get a a|lease-set a 1 0 0 1|x|",
        &format!(
            "mg a v f c l h t|mg a v f c l h t|ms a 1 c F0 T0 C18446744073709551615|x|{claim}{claim}"
        ),
        &format!("EN|EN|EX c0|HD c7|{placeholder}NS c0|{placeholder}"),
        "LVALUE a 8 0 0||LVALUE a 1 0 0||NOT_STORED|",
    );
}

#[test]
fn only_a_placeholder_is_a_miss_and_no_value_takes_a_second_request() {
    check(
        MEMCACHED,
        "get a b c|",
        "get a b c|",
        &format!("VALUE a 0 0||VALUE b 4294958765 37|{SIGNATURE}|VALUE c 4294958765 0||END|"),
        "VALUE a 0 0||VALUE c 4294958765 0||",
    );
}

#[test]
fn a_hold_off_on_an_old_memcached_is_a_delete_and_a_placeholder() {
    check(LOOKASIDE, "delete a 2|", "delete a 2|", "DELETED|", "DELETED|");
    check(
        CLASSIC,
        "delete a 2|",
        &format!("delete a|set a 4294958765 3 39|{SIGNATURE}..|"),
        "DELETED|STORED|",
        "DELETED|",
    );
}

#[test]
fn a_key_that_is_no_word_stays_a_key() {
    check(
        MEMCACHED,
        "md YQ0KZmx1c2hfYWxs b|delete noreply|",
        "mg YQ0KZmx1c2hfYWxs b f c t s u|md YQ0KZmx1c2hfYWxs b|mg bm9yZXBseQ== b f c t s u|md bm9yZXBseQ== b|",
        "EN|NF|HD f0 s1|HD|",
        "NF|DELETED|",
    );
}

#[test]
fn a_time_that_memcached_cannot_read_is_brought_within_its_range() {
    check(CLASSIC, "touch a 4000000000|", "touch a 2147483647|", "TOUCHED|", "TOUCHED|");
}

#[test]
fn what_a_server_lacks_is_refused_without_asking() {
    let refusals = format!("{}|{}|", Failure::NeedsMeta.line(), Failure::PrefixNeedsFlush.line());
    check(CLASSIC, "lease-get a|delete-prefix a|", "", "", &refusals);
}

#[test]
fn a_reply_to_nothing_is_out_of_step() {
    for answer in ["ERROR|", "VALUE b 0 1|x|", "VALUE a 0 1|xyz|", "END|END|"] {
        let mut pipeline = greeted(LOOKASIDE);
        pipeline.push(&Request::keyed(Command::GET, b"a"), 0).unwrap();
        assert!(pipeline.receive(&bytes(answer), &mut |_, _| {}).is_err(), "{answer}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn whatever_a_server_sends_no_request_is_answered_twice(
        answer in "((VALUE|LVALUE|VA|HD|EN|ME|NS|EX|END|DELETED|SERVER_ERROR|a|b|0|1|-1|W|c9|f4294958765|s38|exp=)( |\\|){1,2}){0,30}",
        is_memcached: bool,
    ) {
        let mut pipeline = greeted(if is_memcached { MEMCACHED } else { LOOKASIDE });
        let commands = [Command::GET, Command::GET, Command::LeaseGet, Command::delete(2), Command::Inspect];
        for (tag, command) in commands.into_iter().enumerate() {
            pipeline.push(&Request::keyed(command, b"a"), tag).unwrap();
        }
        let mut tags = Vec::new();
        let _ = pipeline.receive(&bytes(&answer), &mut |tag, _| tags.push(tag));
        tags.extend(pipeline.tags());
        tags.sort_unstable();
        prop_assert_eq!(tags, [0, 1, 2, 3, 4]);
    }
}
