//! The built-in macros that take arguments. Those that bind variables are in `loops`.

use std::ops::Range;
use std::rc::Rc;

use serde_json_lenient::Value;

use super::budget::VALUE_BYTES;
use super::call::{BuiltIn, Call};
use super::error::{Error, Result, shortened};
use super::hashing;
use super::scope::Scope;
use super::values::{compare, kind, mismatch, to_double, to_integer, to_switch, to_text};
use crate::topology::ConfigError;
use crate::topology::mcrouter::parse;

const MAX_IMPORTS: usize = 1000;
const VALUE: &[&str] = &["value"];
const DICTIONARY: &[&str] = &["dictionary"];
const PAIR: &[&str] = &["A", "B"];
const COLLECTION: &str = "a list, an object or a string";

type Run = fn(&mut Call) -> Result<Value>;

pub fn named(name: &str) -> Option<BuiltIn> {
    let (parameters, run): (&[&str], Run) = match name {
        "import" => (&["path", "default"], import),
        "define" => (&["result"], |call| call.pass(0)),
        "defined" => (&["name"], is_defined),
        "fail" => (&["msg"], fail),
        "isLocalIp" => (&["ip"], is_local_ip),

        "int" => (VALUE, |call| to_integer(&call.value(0)?)),
        "double" => (VALUE, |call| to_double(&call.value(0)?)),
        "bool" => (VALUE, |call| to_switch(&call.value(0)?)),
        "str" => (VALUE, |call| to_text(&call.value(0)?)),
        "isInt" => (VALUE, |call| Ok(call.peek(0)?.is_i64().into())),
        "isDouble" => (VALUE, |call| Ok(call.peek(0)?.is_f64().into())),
        "isBool" => (VALUE, |call| Ok(call.peek(0)?.is_boolean().into())),
        "isString" => (VALUE, |call| Ok(call.peek(0)?.is_string().into())),
        "isArray" => (VALUE, |call| Ok(call.peek(0)?.is_array().into())),
        "isObject" => (VALUE, |call| Ok(call.peek(0)?.is_object().into())),

        "if" => (&["condition", "is_true", "is_false"], choose),
        "not" => (&["A"], |call| Ok((!call.switch(0)?).into())),
        "and" => (PAIR, |call| Ok((call.switch(0)? && call.switch(1)?).into())),
        "or" => (PAIR, |call| Ok((call.switch(0)? || call.switch(1)?).into())),
        "equals" => (PAIR, |call| Ok(compare(&call.value(0)?, &call.value(1)?).is_eq().into())),
        "less" => (PAIR, is_less),

        "add" => (PAIR, |call| Ok(call.integer(0)?.wrapping_add(call.integer(1)?).into())),
        "sub" => (PAIR, |call| Ok(call.integer(0)?.wrapping_sub(call.integer(1)?).into())),
        "mul" => (PAIR, |call| Ok(call.integer(0)?.wrapping_mul(call.integer(1)?).into())),
        "div" => (PAIR, |call| Ok(call.integer(0)?.wrapping_div(divisor(call)?).into())),
        "mod" => (PAIR, |call| Ok(call.integer(0)?.wrapping_rem(divisor(call)?).into())),
        "bitwiseNot" => (&["A"], |call| Ok((!call.integer(0)?).into())),
        "bitwiseAnd" => (PAIR, |call| Ok((call.integer(0)? & call.integer(1)?).into())),
        "bitwiseOr" => (PAIR, |call| Ok((call.integer(0)? | call.integer(1)?).into())),
        "bitwiseXor" => (PAIR, |call| Ok((call.integer(0)? ^ call.integer(1)?).into())),
        "bitwiseLeftShift" => (PAIR, |call| shift(call, u64::checked_shl)),
        "bitwiseRightShift" => (PAIR, |call| shift(call, u64::checked_shr)),

        "size" => (DICTIONARY, |call| Ok(size(call)?.into())),
        "empty" => (DICTIONARY, |call| Ok((size(call)? == 0).into())),
        "keys" => (DICTIONARY, |call| Ok(call.object(0)?.into_iter().map(|it| it.0).collect())),
        "values" => (DICTIONARY, |call| Ok(call.object(0)?.into_iter().map(|it| it.1).collect())),
        "sort" => (DICTIONARY, sort),
        "contains" => (&["dictionary", "key"], contains),
        "select" => (&["dictionary", "key", "default"], select),
        "set" => (&["dictionary", "key", "value"], set),
        "slice" => (&["dictionary", "from", "to"], slice),
        "split" => (&["dictionary", "delim"], split),
        "merge" => (&["params"], merge),
        "range" => (&["from", "to"], range),

        "hash" => (VALUE, hashing::hash),
        "weightedHash" => (&["dictionary", "key"], hashing::weighted_hash),
        "shuffle" => (&["dictionary", "seed"], hashing::shuffle),
        _ => return None,
    };
    let has_optional = matches!(parameters, [.., "default" | "seed"]);
    Some(BuiltIn { parameters, required: parameters.len() - usize::from(has_optional), run })
}

fn import(call: &mut Call) -> Result<Value> {
    let path = call.text(0)?;
    let memo = Rc::clone(call.expander.imports.entry(path.clone()).or_default());
    if call.expander.imports.len() > MAX_IMPORTS {
        return Err(Error::limit(format!("over {MAX_IMPORTS} files are imported")));
    }
    let value = memo.get_or_expand(|| match call.expander.host.import(&path) {
        Err(_) if call.has(1) => call.peek(1),
        Err(cause) => Err(Error::new(cause)),
        Ok(text) => match expand_import(call, &text) {
            Err(error) if call.has(1) && !error.is_limit => {
                let (path, error) = (shortened(&path), ConfigError::from(error));
                tracing::warn!("using the default for the import {path}: {error}");
                call.peek(1)
            }
            result => result,
        },
    });
    call.expander.budget.own(value.map_err(|error| error.in_file(&path))?)
}

fn expand_import(call: &mut Call, text: &str) -> Result<Rc<Value>> {
    call.expander.budget.spend(text.len())?;
    let file = parse(text).map_err(Error::new)?;
    call.expander.budget.scan(&file)?;
    call.expander.expand(&file, &Scope::default())
}

fn is_defined(call: &mut Call) -> Result<Value> {
    let name = call.text(0)?;
    call.expander.is_defined(&name, call.scope).map(Value::from)
}

fn fail(call: &mut Call) -> Result<Value> {
    Err(Error::new(match call.value(0)? {
        Value::String(message) => shortened(&message),
        other => shortened(&other.to_string()),
    }))
}

fn is_local_ip(call: &mut Call) -> Result<Value> {
    let Ok(ip) = call.text(0)?.parse() else { return Ok(false.into()) };
    call.expander.host.is_local_ip(ip).map(Value::from).map_err(Error::new)
}

fn choose(call: &mut Call) -> Result<Value> {
    let branch = if call.switch(0)? { 1 } else { 2 };
    call.pass(branch)
}

fn is_less(call: &mut Call) -> Result<Value> {
    let pair = [call.value(0)?, call.value(1)?];
    refuse_objects(&pair)?;
    Ok(compare(&pair[0], &pair[1]).is_lt().into())
}

fn sort(call: &mut Call) -> Result<Value> {
    let mut items = call.list(0)?;
    refuse_objects(&items)?;
    items.sort_by(compare);
    Ok(items.into())
}

fn refuse_objects(values: &[Value]) -> Result<()> {
    match values.iter().any(Value::is_object) {
        true => Err(Error::new("objects have no order")),
        false => Ok(()),
    }
}

fn divisor(call: &mut Call) -> Result<i64> {
    Some(call.integer(1)?).filter(|&it| it != 0).ok_or_else(|| Error::new("it divides by zero"))
}

fn shift(call: &mut Call, shift: fn(u64, u32) -> Option<u64>) -> Result<Value> {
    let (word, bits) = (call.integer(0)? as u64, call.integer(1)?);
    let shifted = bits.try_into().ok().and_then(|bits| shift(word, bits));
    Ok((shifted.ok_or_else(|| Error::new("a shift is by 0 to 63 bits"))? as i64).into())
}

fn size(call: &mut Call) -> Result<usize> {
    match &*call.peek(0)? {
        Value::String(text) => Ok(text.len()),
        Value::Array(items) => Ok(items.len()),
        Value::Object(fields) => Ok(fields.len()),
        other => Err(call.mismatch(0, COLLECTION, other)),
    }
}

fn contains(call: &mut Call) -> Result<Value> {
    let dictionary = call.peek(0)?;
    if !dictionary.is_object() {
        call.expander.budget.scan(&dictionary)?;
    }
    Ok(Value::Bool(match &*dictionary {
        Value::Object(fields) => fields.contains_key(&call.text(1)?),
        Value::String(text) => text.contains(&call.text(1)?),
        Value::Array(items) => {
            let wanted = call.value(1)?;
            items.iter().any(|item| compare(item, &wanted).is_eq())
        }
        other => return Err(call.mismatch(0, COLLECTION, other)),
    }))
}

fn select(call: &mut Call) -> Result<Value> {
    let dictionary = call.peek(0)?;
    let (found, key) = match &*dictionary {
        Value::Object(fields) => {
            let key = call.text(1)?;
            (fields.get(&key), key)
        }
        Value::Array(items) => {
            let key = call.integer(1)?;
            let index = if key < 0 { key + items.len() as i64 } else { key };
            (usize::try_from(index).ok().and_then(|index| items.get(index)), key.to_string())
        }
        other => return Err(call.mismatch(0, "a list or an object", other)),
    };
    match found {
        Some(value) => call.expander.budget.copy(value),
        None if call.has(2) => call.pass(2),
        None => Err(Error::new(format!("there is no entry \"{}\"", shortened(&key)))),
    }
}

fn set(call: &mut Call) -> Result<Value> {
    let (mut dictionary, value) = (call.value(0)?, call.value(2)?);
    match &mut dictionary {
        Value::Object(fields) => drop(fields.insert(call.text(1)?, value)),
        Value::Array(items) => {
            let index = call.integer(1)?;
            let item = usize::try_from(index).ok().and_then(|index| items.get_mut(index));
            *item.ok_or_else(|| Error::new(format!("the list has no item {index}")))? = value;
        }
        other => return Err(call.mismatch(0, "a list or an object", other)),
    }
    Ok(dictionary)
}

/// Both ends are included.
fn slice(call: &mut Call) -> Result<Value> {
    let indices = |call: &mut Call, length: usize| -> Result<Range<usize>> {
        let end = call.integer(2)?.saturating_add(1).clamp(0, length as i64);
        Ok(call.integer(1)?.clamp(0, end) as usize..end as usize)
    };
    match call.value(0)? {
        Value::Object(mut fields) => {
            let keys = call.text(1)?..=call.text(2)?;
            fields.retain(|key, _| keys.contains(key));
            Ok(fields.into())
        }
        Value::Array(mut items) => Ok(items.drain(indices(call, items.len())?).collect()),
        Value::String(text) => match text.get(indices(call, text.len())?) {
            Some(part) => Ok(part.into()),
            None => Err(Error::new("it would cut a character in two")),
        },
        other => Err(call.mismatch(0, COLLECTION, &other)),
    }
}

fn split(call: &mut Call) -> Result<Value> {
    let (text, delimiter) = (call.text(0)?, call.text(1)?);
    if delimiter.is_empty() {
        return Ok(vec![text].into());
    }
    call.expander.budget.spend(text.split(&delimiter).count() * VALUE_BYTES)?;
    Ok(text.split(&delimiter).collect())
}

fn merge(call: &mut Call) -> Result<Value> {
    let mut parts = call.list(0)?.into_iter();
    let mut whole = parts.next().ok_or_else(|| Error::new("there is nothing to merge"))?;
    if !(whole.is_array() || whole.is_object() || whole.is_string()) {
        return Err(mismatch(COLLECTION, &whole).in_item(0).in_field("params"));
    }
    for (index, part) in (1..).zip(parts) {
        append(&mut whole, part).map_err(|error| error.in_item(index).in_field("params"))?;
    }
    Ok(whole)
}

/// Of two fields with one key, that of `part` stays.
pub fn append(whole: &mut Value, part: Value) -> Result<()> {
    match (whole, part) {
        (Value::Array(whole), Value::Array(part)) => whole.extend(part),
        (Value::Object(whole), Value::Object(part)) => whole.extend(part),
        (Value::String(whole), Value::String(part)) => whole.push_str(&part),
        (whole, part) => return Err(mismatch(&format!("{}, like the first", kind(whole)), &part)),
    }
    Ok(())
}

fn range(call: &mut Call) -> Result<Value> {
    let numbers = call.integer(0)?..=call.integer(1)?;
    call.expander.budget.spend(numbers.size_hint().0.saturating_mul(VALUE_BYTES))?;
    Ok(numbers.collect())
}
