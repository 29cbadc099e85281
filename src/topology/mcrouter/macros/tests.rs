use serde_json_lenient::json;

use super::*;

/// A machine with these files.
struct Files<'a>(&'a [(&'a str, &'a str)]);

impl MacroHost for Files<'_> {
    fn import(&mut self, path: &str) -> Result<String, String> {
        let file = self.0.iter().find(|(name, _)| *name == path);
        file.map(|(_, text)| (*text).into()).ok_or("no such file".into())
    }

    fn is_local_ip(&mut self, ip: IpAddr) -> Result<bool, String> {
        Ok(ip.is_loopback())
    }
}

const FILES: &[(&str, &str)] = &[
    ("list", r#"["%default-region%", /* a comment */ 2,]"#),
    ("library", r#"{"twice": {"type": "macroDef", "params": ["x"], "result": "%x%%x%"}}"#),
    ("broken", "[\n1 2]"),
    ("circle", r#"["@import(circle)"]"#),
    ("huge", r#""@range(@int(0), @int(99999999))""#),
];

fn environment() -> Environment {
    let constants = [("tier", "web"), ("default-region", "ignored")];
    Environment {
        home: "/east/a/".parse().ok(),
        host_id: 1 << 32 | 7,
        constants: constants.map(|(name, text)| (name.into(), text.into())).into(),
        cores: 4,
        ..Environment::default()
    }
}

fn expand(macros: Value, value: Value) -> Result<Value, String> {
    let text = json!({"macros": macros, "it": value}).to_string();
    let expanded = expand_macros(&text, &environment(), &mut Files(FILES));
    Ok(parse(&expanded.map_err(|error| error.to_string())?).unwrap()["it"].take())
}

fn definitions() -> Value {
    json!(["@import(library)", [{
        "letters": {"type": "constDef", "result": "@split(c a b, \\ )"},
        "ages": {"type": "constDef", "result": {"ann": 3, "bo": 1, "cy": 2}},
        "me": {"type": "constDef", "result": "%me%"},
        "server": {
            "type": "macroDef",
            "params": ["host", {"name": "port", "default": "11211"}, {"name": "tls", "optional": true}],
            "result": "@if(@defined(tls), %host%:%port%:ascii:ssl, %host%:%port%)"
        },
        "peek": {"type": "macroDef", "result": "%item%"},
        "again": {"type": "macroDef", "result": ["@again"]},
        "pair": {"type": "macroDef", "params": ["x"], "result": ["%x%", "%x%"]},
        "spin": {
            "type": "macroDef",
            "params": ["n"],
            "result": "@or(@equals(%n%, @int(0)), @and(@spin(@sub(%n%, @int(1))), @spin(@sub(%n%, @int(1)))))"
        }
    }]])
}

#[track_caller]
fn check(cases: Value) {
    for case in cases.as_array().unwrap() {
        assert_eq!(expand(definitions(), case[0].clone()).as_ref(), Ok(&case[1]), "{}", case[0]);
    }
}

#[track_caller]
fn check_errors(cases: Value) {
    for case in cases.as_array().unwrap() {
        let error = expand(definitions(), case[0].clone()).unwrap_err();
        assert!(error.contains(case[1].as_str().unwrap()) && error.len() < 1000, "{error}");
    }
}

#[test]
fn macros_and_constants_are_substituted() {
    check(json!([
        ["@server(a)", "a:11211"],
        ["@server( @twice(é) , 1, yes)", "éé:1:ascii:ssl"],
        [{"type": "server", "host": "a", "port": "2"}, "a:2"],
        [{"%tier%-pool": "%letters%"}, {"web-pool": ["c", "a", "b"]}],
        [{"vars": {"a": "%b%!", "b": "twice"}, "x": "%a%", "y": "@%b%(y)"}, {"x": "twice!", "y": "yy"}],
        [["\\@a 5\\% \\\\", "@twice(\\,\\)\\ )", "@twice()"], ["@a 5% \\", ",) ,) ", ""]],
        [["%default-route%", "%default-region%", "%default-cluster%"], ["/east/a/", "east", "a"]],
        [["%hostid%", "%num-proxies%", "%router-name%"], [7, 4, "unknown"]],
        ["@import(list)", ["east", 2]],
        [["@import(absent, none)", "@import(broken, none)"], ["none", "none"]],
        [{"type": "define", "vars": {"a": 1}, "result": "%a%"}, 1],
        [["@defined(tier)", "@defined(tls)"], [true, false]],
        [["@isLocalIp(::1)", "@isLocalIp(192.0.2.1)", "@isLocalIp(name)"], [true, false, false]],
    ]));
}

#[test]
fn built_ins_convert_compare_and_compute() {
    check(json!([
        [["@int(-5)", "@int(@double(2.0))", "@int(@bool(on))", "@double(0.5)"], [-5, 2, 1, 0.5]],
        [["@str(@int(5))", "@str(@double(5.5))", "@str(@bool(true))"], ["5", "5.5", "1"]],
        [["@isInt(1)", "@isInt(@int(1))", "@isDouble(@double(1))"], [false, true, true]],
        [["@isBool(@bool(0))", "@isString(1)"], [true, true]],
        [["@isArray(%letters%)", "@isObject(%letters%)"], [true, false]],
        [["@less(10, 9)", "@less(@int(10), @double(9.5))"], [true, false]],
        [["@equals(@int(1), @double(1))", "@equals(@int(1), 1)"], [true, false]],
        [{"type": "equals", "A": "%ages%", "B": {"ann": 3, "bo": 1, "cy": 2.5}}, false],
        [["@or(@bool(1), @fail(no))", "@not(@and(@bool(0), @fail(no)))"], [true, true]],
        [{"type": "transform", "dictionary": ["add", "sub", "mul", "div", "mod"],
          "itemTransform": "@%item%(@int(-7), @int(2))"}, [-5, -9, -14, -3, -1]],
        [{"type": "transform", "dictionary": ["And", "Or", "Xor", "LeftShift", "RightShift"],
          "itemTransform": "@bitwise%item%(@int(6), @int(2))"}, [2, 6, 4, 24, 1]],
        ["@bitwiseNot(@int(0))", -1],
        ["@div(@int(-9223372036854775808), @int(-1))", i64::MIN],
    ]));
}

#[test]
fn built_ins_take_collections_apart_and_join_them() {
    check(json!([
        [["@size(é)", "@size(%ages%)", "@empty()", "@empty(%letters%)"], [2, 3, true, false]],
        [["@contains(%ages%, bo)", "@contains(%letters%, d)", "@contains(abc, bc)"], [true, false, true]],
        [["@keys(%ages%)", "@sort(@values(%ages%))"], [["ann", "bo", "cy"], [1, 2, 3]]],
        [["@select(%ages%, cy)", "@select(%letters%, @int(-1))", "@select(%ages%, x, y)"], [2, "b", "y"]],
        ["@set(%letters%, @int(0), z)", ["z", "a", "b"]],
        ["@slice(@set(%ages%, bz, new), b, cy)", {"bo": 1, "bz": "new", "cy": 2}],
        [["@slice(%letters%, @int(1), @int(9))", "@slice(abcd, @int(-1), @int(1))"], [["a", "b"], "ab"]],
        [["@slice(abcd, @int(3), @int(1))", "@merge(%letters%)"], ["", "cab"]],
        [{"type": "merge", "params": [{"a": 1, "b": 1}, {"b": 2}]}, {"a": 1, "b": 2}],
        [["@range(@int(2), @int(4))", "@range(@int(2), @int(1))"], [[2, 3, 4], []]],
        [["@split(a..b., .)", "@split(ab,)"], [["a", "", "b", ""], ["ab"]]],
    ]));
}

#[test]
fn loops_bind_keys_and_items() {
    check(json!([
        [{"type": "transform", "dictionary": "%letters%", "itemName": "x", "itemTransform": ["%key%", "%x%"]},
         [[0, "c"], [1, "a"], [2, "b"]]],
        [{"type": "transform", "dictionary": {"a b": 1, "c": 2}, "keyTransform": "@split(%key%,\\ )"},
         {"a": 1, "b": 1, "c": 2}],
        [{"type": "process", "dictionary": "%ages%", "initialValue": 10, "transform": "@add(%value%, %item%)"}, 16],
        [{"type": "foreach", "from": "%ages%", "where": "@less(%item%, @int(3))"}, {"bo": 1, "cy": 2}],
        [{"type": "foreach", "from": "%letters%", "top": 2, "use": {"%item%": "%key%"}}, {"c": 0, "a": 1}],
        [{"type": "foreach", "from": "%letters%", "where": false}, []],
        [{"type": "foreach", "from": {}, "noMatchResult": "%tier%"}, "web"],
    ]));
}

/// The hashes are those in mcrouter's tests, and the orders are from libstdc++ 12's `std::shuffle`.
#[test]
fn hashes_and_seeded_shuffles_are_mcrouters() {
    check(json!([
        [["@hash(abcd)", "@hash(@int(2313))"], [6660178300034425268_i64, -4996987850411076878_i64]],
        [{"type": "weightedHash", "dictionary": {"a": 0, "b": 1}, "key": "k"}, "b"],
        ["@shuffle(@range(@int(0), @int(6)), @int(123))", [2, 3, 1, 0, 4, 6, 5]],
        ["@shuffle(@range(@int(0), @int(7)), @int(0))", [5, 7, 1, 4, 0, 2, 6, 3]],
        ["@slice(@shuffle(@range(@int(0), @int(49999)), @int(9)), @int(0), @int(2))", [45614, 7319, 42876]],
    ]));
    let shuffled = || expand(json!({}), json!("@shuffle(@range(@int(0), @int(99)))")).unwrap();
    assert_eq!(shuffled(), shuffled());
    assert_ne!(shuffled(), Value::from_iter(0..100));
}

#[test]
fn an_error_gives_its_path_and_its_cause() {
    check_errors(json!([
        [{"a": [0, "@server(@nope)"]}, "it.a[1] > @server.host: there is no macro \"nope\""],
        ["@add(1, 2)", "it > @add.A: it must be an integer, such as @int(1), not a string"],
        ["@import(broken)", "it > @import(broken): line 2, column 3"],
        ["@import(absent)", "@import(absent): no such file"],
        ["@import(circle)", "@import(circle)[0] > @import(circle): it is defined in terms of itself"],
        ["%me%", "it > %me% > %me%: it is defined in terms of itself"],
        [{"vars": {"a": "%b%", "b": "%a%"}}, "in terms of itself"],
        [{"type": "transform", "dictionary": [1], "itemTransform": "@peek"}, "constant \"item\""],
        ["port %hostid%", "%hostid%: it must be a string"],
        ["5%", "not closed"],
        ["@server", "@server.host: this argument is missing"],
        [{"type": "if", "condition": true, "is_true": 1}, "is_false: this argument is missing"],
        ["@server(a, b, c, d)", "at most 3 arguments"],
        ["@server(a", "do not match"],
        ["@server(@twice(a, b)", "do not match"],
        ["@fail(no such tier)", "it > @fail: no such tier"],
        ["@mod(@int(1), @int(0))", "by zero"],
        ["@int(1.5)", "\"1.5\" cannot be made an integer"],
        ["@double(inf)", "cannot be made a double"],
        ["@slice(é, @int(0), @int(0))", "cut a character"],
        ["@less(%ages%, %ages%)", "no order"],
        [{"type": "merge", "params": [[], {}]}, "@merge.params[1]: it must be a list"],
        [{"type": "weightedHash", "dictionary": {"a": 0}, "key": 1}, "no choice has any weight"],
    ]));
    let late = json!({"m": {"type": "macroDef", "params": [{"name": "a", "default": 1}, "b"], "result": 1}});
    assert!(
        expand(late, json!(1)).unwrap_err().starts_with("macros.m.params[1]: it must be optional")
    );
}

#[test]
fn expansion_is_bounded_in_depth_size_and_time() {
    let repeat = |times: u32, start: Value, step: Value| {
        let dictionary = format!("@range(@int(1), @int({times}))");
        json!({"type": "process", "dictionary": dictionary, "initialValue": start, "transform": step})
    };
    check_errors(json!([
        ["@again", "nested over 250 deep"],
        [repeat(5000, json!(0), json!(["%value%"])), "nested over 100 deep"],
        [repeat(60, json!("x"), json!("@twice(%value%)")), "256 MB"],
        [repeat(60, json!("x"), json!("@pair(%value%)")), "256 MB"],
        [repeat(25, json!("x"), json!("@twice(%value%)")), "expand to more than 16 MB"],
        ["@spin(@int(30))", "256 MB"],
        ["@range(@int(-9223372036854775808), @int(9223372036854775807))", "256 MB"],
        ["@import(huge, a default does not hide it)", "256 MB"],
        [repeat(1001, json!(0), json!("@import(@str(%item%), 0)")), "over 1000 files"],
        [format!("@size({})", ",".repeat(1000)), "over 1000 arguments"],
    ]));
}

#[test]
fn a_large_fleet_is_well_within_the_bounds() {
    let servers = json!({"type": "transform", "dictionary": "@range(@int(1), @int(100))",
        "itemTransform": "@server(%pool%.cache.example.org, @str(%item%))"});
    let pools = json!({"type": "foreach", "from": "@range(@int(1), @int(500))",
        "use": {"vars": {"pool": "@str(%item%)"}, "%pool%": {"servers": servers}}});
    assert_eq!(
        expand(definitions(), pools).unwrap()["500"]["servers"][99],
        "500.cache.example.org:100"
    );
}

#[test]
fn only_a_file_that_uses_macros_is_expanded() {
    let expand = |text| expand_macros(text, &environment(), &mut Files(FILES)).unwrap();
    for text in [
        r#"{"policies": {"a%b%": "@home", "@x(y)": "5%", "vars": "a\\b", "type": "set"}} // kept"#,
        "{not JSON",
    ] {
        assert_eq!(expand(text), text);
    }
    assert_eq!(expand(r#"{"%default-route%": 1}"#), r#"{"/east/a/":1}"#);
    assert_eq!(expand(r#"{"a": "@import(list)"}"#), r#"{"a":["east",2]}"#);
    assert_eq!(expand(r#"{"a": {"type": "merge", "params": [[1], [2]]}}"#), r#"{"a":[1,2]}"#);
}
