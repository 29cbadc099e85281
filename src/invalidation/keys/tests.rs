//! From a template's text to the keys of a row.

use std::collections::BTreeSet;

use super::{Coverage, Syntax, Syntaxes, Template, Value, describe, widened};
use crate::protocol::Invalidation;

fn template(key: &str) -> Template {
    format!("t={key}").parse().unwrap()
}

/// Every field has this value. `None` if the keys are not known.
fn keys(key: &str, syntax: Syntax, value: Value) -> Option<String> {
    let mut keys = Vec::new();
    let are_known = template(key).key.render(&[syntax; 2], |_| value, &mut keys);
    are_known.then(|| String::from_utf8(keys).unwrap().trim_end().into())
}

fn render(key: &str, syntax: Syntax, value: &[u8]) -> String {
    keys(key, syntax, Value::Text(value)).unwrap()
}

fn prefix(text: &str) -> Invalidation {
    Invalidation::Prefix { prefix: text.as_bytes().into(), may_flush: false }
}

#[test]
fn no_value_becomes_a_second_key() {
    for (key, value, expected) in [
        ("k:{c}:x", "a b\r\nflush_all", "k:a%20b%0D%0Aflush_all:x"),
        ("k:{c}", "100%é", "k:100%é"),
        ("k:{ c : lower }{c:}", "A", "k:aA"),
        ("k:{exact}", "A", "k:A"),
        ("k:{c:lower:exact}", "É B", "k:é%20b"),
        ("k:{c:url}", "a@é %", "k:a%40%C3%A9%20%25"),
        ("{c:hex}", "\0z", "007a"),
        ("{c:uuid}", "0123456789abcdef", "30313233-3435-3637-3839-616263646566"),
        ("k/{c:rails}", "a@é %\n\x7f", "k/a@%C3%A9%20%25%A%7F"),
        ("{c:lower:url} ", "É@", "%C3%A9%40"),
        ("{c:url:lower}", "É@", "%c3%89%40"),
        ("{c:hex:upper}", "z", "7A"),
        ("{@table:upper}:{c}", "1", "T:1"),
    ] {
        assert_eq!(render(key, Syntax::Text, value.as_bytes()), expected);
    }
}

/// The digests are from Python's `hashlib`.
#[test]
fn a_hash_takes_its_text_whole_and_unescaped() {
    let long = "x".repeat(5000);
    for (key, value, expected) in [
        ("f.{md5({c}:)}", "7", "f.03a149245ce7dd9921af995e04819f39"),
        ("{md5({c}:)}", "a b", "3da13a7e5fef3f55c07365ed629f921f"),
        ("{md5({c:length}:{c},)}", "é ", "607fa176b63c6121be3853b9d8445002"),
        ("{md5()}", "", "d41d8cd98f00b204e9800998ecf8427e"),
        ("{md5({c})}", &long, "a6bb7bde3251ca2d810d32dadd9e8ae7"),
        (r#"{md5({{"id":{c}}})}"#, "7", "f909686c4adf64f7a8c468b29e6e66aa"),
        ("{sha1(a {c})}", "b", "7dbde93504122a707f849f2c12bdd9de71b41929"),
        ("{sha1({md5({c})})}", "7", "2abd9867cad9eeee50033bf1d4310baa0c3c2aed"),
        ("{sha256(a b)}", "", "c8687a08aa5d6ed2044328fa6a697ab8e96dc34291e8c2034ae8c38e6fcc6d65"),
    ] {
        assert_eq!(render(key, Syntax::Text, value.as_bytes()), expected, "{key}");
    }
    assert_eq!(keys("{md5({c})}", Syntax::Text, Value::Text(&vec![0; 2 << 20])), None);
    assert!(matches!(template("f.{md5()}").key_range(), Invalidation::Key { .. }));
}

#[test]
fn null_gives_no_key_unless_there_is_a_default() {
    for (key, expected) in [
        ("k:{c}", ""),
        ("k:{md5({c})}", ""),
        ("k:{c:default()}", "k:"),
        ("k:{c:lower:default(A: b)}", "k:A:%20b"),
        ("k:{c:default(A):lower}", "k:a"),
        ("{md5({c:default(None)}:)}", "6846ba559f7f55c20a67d890d03d20e0"),
    ] {
        assert_eq!(keys(key, Syntax::Text, Value::Null).unwrap(), expected);
    }
    assert_eq!(keys("k:{c:default()}", Syntax::Text, Value::Unknown), None);
}

#[test]
fn a_date_is_formatted_or_else_unknown() {
    for (key, value, expected) in [
        ("{c:date}", "2026-01-02 03:04:05", Some("2026-01-02")),
        ("{c:date(%Y%m%d%H%M%S%f)}", "2026-01-02 03:04:05.06+00", Some("20260102030405060000")),
        ("{c:date(%y %H:%M%%)}", "2026-01-02", Some("26%2000:00%")),
        ("{c:date(%s)}", "1970-01-02 00:00:01.9", Some("86401")),
        ("{c:date(%s)}", "1969-01-02", None),
        ("{c:date}", "infinity", None),
        ("{c:date}", "0044-03-15 BC", None),
        ("{c:date}", "03:04:05", None),
    ] {
        assert_eq!(keys(key, Syntax::Time, Value::Text(value.as_bytes())).as_deref(), expected);
    }
}

#[test]
fn a_value_that_drivers_spell_in_several_ways_gives_a_key_for_each() {
    assert_eq!(render("k:{c}", Syntax::Boolean, b"t"), "k:t k:true k:True k:1");
    assert_eq!(render("k:{c:exact}", Syntax::Boolean, b"f"), "k:f");
    assert_eq!(render("{md5({c})}", Syntax::Boolean, b"f").split(' ').count(), 4);
    assert_eq!(render("{a}-{b}", Syntax::ZeroFilled(2), b"7"), "7-7 07-7 7-07 07-07");
    let (text, digits) =
        ("6ccd780c-baba-1026-9564-5b8c656024db", "6ccd780cbaba102695645b8c656024db");
    let swapped = hex::decode("1026baba6ccd780c95645b8c656024db").unwrap();
    assert!(render("{c:uuid}", Syntax::Bytes, &swapped).ends_with(text));
    assert_eq!(render("{c:uuid}", Syntax::Text, digits.as_bytes()), [digits, text].join(" "));
}

#[test]
fn a_key_that_rails_would_shorten_is_deleted_by_its_start() {
    let (template, long) = (template("k/{c:rails}/x"), "k/".to_owned() + &"a".repeat(300));
    assert_eq!(template.key.as_range(long.as_bytes()), Some(prefix(&long[..128])));
    assert_eq!(template.key.as_range(&long.as_bytes()[..250]), None);
    let shortened = format!("{}:hash:{}", &long[..212], "0".repeat(32));
    assert!(Coverage::of_templates(&[template]).must_miss(shortened.as_bytes(), true));
}

#[test]
fn a_rows_prefix_that_waits_makes_only_its_own_keys_miss() {
    let templates = ["/*/*/s:{id}:*", "/*/*/*", "u:{id}"].map(|key| format!("t={key}").parse());
    let templates = Vec::from_iter(templates.into_iter().flatten());
    let waiting = BTreeSet::from(["/*/*/s:1:", "/*/*/s:1:a", "/*/*/s:3:"].map(prefix));
    let coverage = Coverage::new(&templates, true, &Syntaxes::new(), false, &waiting);
    let keys = ["s:1:b", "/*/*/s:3:", "s:2:a", "s:10:a", "u:1"];
    let misses = keys.map(|key| coverage.must_miss(key.as_bytes(), false));
    assert!(coverage.suspends_any() && misses == [true, true, false, false, false]);
}

#[test]
fn a_rows_prefix_widens_to_the_nearest_templates() {
    let templates = ["{a}", "s:{id}:*", "s{id}", "u:{id}"].map(template);
    assert_eq!(describe([&widened(prefix("s:1:"), &templates)]), "the keys s:*");
}

#[test]
fn a_wildcard_matches_tables_and_narrows_its_prefix_for_each() {
    let template: Template = "a*b*bc=k:{@table}:{id}".parse().unwrap();
    let matches = ["abbc", "a_b_bc", "ABBC", "abc", "xabbc", "abbcx"]
        .map(|name| [false, true].map(|ignores_case| template.matches_table(name, ignores_case)));
    assert_eq!(matches, [[true; 2], [true; 2], [false, true], [false; 2], [false; 2], [false; 2]]);
    let ranges = [template.key_range(), template.for_table("a b").without_columns().key_range()];
    assert_eq!(ranges, ["k:", "k:a%20b:"].map(prefix));
    let coverage = Coverage::of_templates(&["*=tag_{@table}".parse().unwrap()]);
    assert_eq!([&b"tag_blog_post"[..], b"tag_a:1"].map(|key| coverage.guards(key)), [true, false]);
}

#[test]
fn a_malformed_template_is_refused() {
    let texts = "t|=k|t=|.t=k|t=k{|t=k}|t=k{}|t=a b{c}|t={c:title}|t={c:exact:url}|t=a*b|t=*{c}|t=a**\
        |t()=k|t(a,)=k|(a)=k|t={md5({c})|t={md4({c})}|t={md5(})}|t={c:date(%B)}|t={c:date(%)}\
        |t={c:default}|t={@table:date}|t={c:hex:hex:hex:hex:hex}|t={md5({md5({md5({md5({md5()})})})})}\
        |a*.t=k|t=k{c} FROM|t=k{c} FROM DELETE FROM t|t=k FROM SELECT 1|t*=k{c} FROM SELECT c\
        |t=k{c} FROM SELECT c; SELECT 1|t=k{c} FROM SELECT c) x|t=k{c} FROM SELECT '{c}'\
        |t=k{c} FROM SELECT {c:hex}|t=k{c} FROM SELECT $1|t=k{c} FROM SELECT c -- x|t=k{c} FROM SELECT 'c";
    for text in texts.split('|') {
        assert!(text.parse::<Template>().is_err(), "{text}");
    }
}
