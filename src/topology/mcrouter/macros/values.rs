//! Conversions and comparisons of JSON values, by the rules of mcrouter's JSON library, folly.

use std::cmp::Ordering;

use serde_json_lenient::{Number, Value};

use super::error::{Error, Result, shortened};

pub fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(number) if number.is_i64() => "an integer",
        Value::Number(_) => "a double",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

pub fn mismatch(expected: &str, found: &Value) -> Error {
    Error::new(format!("it must be {expected}, not {}", kind(found)))
}

pub fn to_integer(value: &Value) -> Result<Value> {
    let is_whole = |double: &f64| double.fract() == 0.0 && double.abs() < i64::MAX as f64;
    let integer = match value {
        Value::Bool(switch) => Some((*switch).into()),
        Value::String(text) => text.trim_ascii().parse().ok(),
        _ => value.as_i64().or(value.as_f64().filter(is_whole).map(|double| double as i64)),
    };
    converted(integer, value, "an integer")
}

pub fn to_double(value: &Value) -> Result<Value> {
    let double = match value {
        Value::Bool(switch) => Some((*switch).into()),
        Value::String(text) => text.trim_ascii().parse().ok(),
        _ => value.as_f64(),
    };
    converted(double.and_then(Number::from_f64), value, "a double")
}

pub fn to_switch(value: &Value) -> Result<Value> {
    let switch = match value {
        Value::String(text) => match &text.trim_ascii().to_ascii_lowercase()[..] {
            "1" | "y" | "yes" | "t" | "true" | "on" => Some(true),
            "0" | "n" | "no" | "f" | "false" | "off" => Some(false),
            _ => None,
        },
        _ => value.as_bool().or(value.as_f64().map(|number| number != 0.0)),
    };
    converted(switch, value, "a boolean")
}

pub fn to_text(value: &Value) -> Result<Value> {
    let text = match value {
        Value::Bool(switch) => Some(u8::from(*switch).to_string()),
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if !number.is_f64() => Some(number.to_string()),
        _ => value.as_f64().map(|double| double.to_string()),
    };
    converted(text, value, "a string")
}

fn converted(result: Option<impl Into<Value>>, from: &Value, to: &str) -> Result<Value> {
    result
        .map(Into::into)
        .ok_or_else(|| Error::new(format!("{} cannot be made {to}", shortened(&from.to_string()))))
}

/// A total order, in which 1 equals 1.0.
pub fn compare(left: &Value, right: &Value) -> Ordering {
    let rank = |value: &Value| match value {
        Value::Null => 0,
        Value::Array(_) => 1,
        Value::Bool(_) => 2,
        Value::Number(_) => 3,
        Value::Object(_) => 4,
        Value::String(_) => 5,
    };
    // The integer parts those that round to one double.
    let magnitude = |number: &Number| {
        let double = number.as_f64().unwrap_or_default();
        (double, number.as_i64().unwrap_or(double as i64))
    };
    match (left, right) {
        (Value::Bool(left), Value::Bool(right)) => left.cmp(right),
        (Value::String(left), Value::String(right)) => left.cmp(right),
        (Value::Number(left), Value::Number(right)) => {
            magnitude(left).partial_cmp(&magnitude(right)).unwrap_or(Ordering::Equal)
        }
        (Value::Array(left), Value::Array(right)) => {
            first_difference(left.iter(), right.iter()).then(left.len().cmp(&right.len()))
        }
        (Value::Object(left), Value::Object(right)) => left
            .keys()
            .cmp(right.keys())
            .then_with(|| first_difference(left.values(), right.values())),
        _ => rank(left).cmp(&rank(right)),
    }
}

fn first_difference<'v>(
    left: impl Iterator<Item = &'v Value>,
    right: impl Iterator<Item = &'v Value>,
) -> Ordering {
    let mut orders = left.zip(right).map(|(left, right)| compare(left, right));
    orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}
