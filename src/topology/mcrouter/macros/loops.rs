//! `transform`, `process` and `foreach`, which expand some of their fields once for each entry of
//! a list or an object. An object's entries come in the order of their keys.

use std::rc::Rc;

use serde_json_lenient::{Map, Value};

use super::budget::{OBJECT_BYTES, VALUE_BYTES};
use super::builtins::append;
use super::call::Arguments;
use super::error::Result;
use super::expander::Expander;
use super::scope::Scope;
use super::values::mismatch;

type Fields = Map<String, Value>;
type Run = fn(&mut Expander, &Fields, &Scope) -> Result<Value>;

pub fn named(name: &str) -> Option<Run> {
    match name {
        "transform" => Some(transform),
        "process" => Some(process),
        "foreach" => Some(foreach),
        _ => None,
    }
}

/// What a loop goes over.
struct Entries<'a> {
    is_object: bool,
    /// A list's keys are its indices.
    pairs: Vec<[Rc<Value>; 2]>,
    /// What the key and the item are called.
    names: [&'a str; 2],
}

impl<'a> Entries<'a> {
    /// The first of `labels` is the field that has the entries. The others may rename the key and
    /// the item.
    fn new(
        expander: &mut Expander,
        fields: &'a Fields,
        labels: [&str; 3],
        scope: &Scope,
    ) -> Result<Self> {
        let source = require(expander, fields, labels[0], scope)?;
        expander.budget.scan(&source)?;
        let is_object = source.is_object();
        let pair = |key: Value, item| [key, item].map(Rc::new);
        let pairs = match Rc::unwrap_or_clone(source) {
            Value::Object(all) => all.into_iter().map(|(key, it)| pair(key.into(), it)).collect(),
            Value::Array(all) => (0_i64..).zip(all).map(|(key, it)| pair(key.into(), it)).collect(),
            other => return Err(mismatch("a list or an object", &other).in_field(labels[0])),
        };
        let names = [name(fields, labels[1], "key")?, name(fields, labels[2], "item")?];
        Ok(Self { is_object, pairs, names })
    }

    fn scope(
        &self,
        expander: &mut Expander,
        [key, item]: &[Rc<Value>; 2],
        outer: &'a Scope,
    ) -> Result<Scope<'a>> {
        expander.budget.spend(VALUE_BYTES + self.names[0].len() + self.names[1].len())?;
        let mut scope = Scope::inside(outer);
        scope.bind(self.names[0], Rc::clone(key))?;
        scope.bind(self.names[1], Rc::clone(item))?;
        Ok(scope)
    }

    fn empty(&self) -> Value {
        if self.is_object { Value::Object(Map::new()) } else { Value::Array(Vec::new()) }
    }
}

fn transform(expander: &mut Expander, fields: &Fields, outer: &Scope) -> Result<Value> {
    let entries = Entries::new(expander, fields, ["dictionary", "keyName", "itemName"], outer)?;
    let (mut list, mut object) = (Vec::new(), Map::new());
    for pair @ [key, item] in &entries.pairs {
        let scope = entries.scope(expander, pair, outer)?;
        if !entries.is_object {
            let item = require(expander, fields, "itemTransform", &scope)?;
            list.push(expander.budget.own(item)?);
            continue;
        }
        // One entry may become several, or none.
        let keys = optional(expander, fields, "keyTransform", &scope)?;
        let keys = match expander.budget.own(keys.unwrap_or_else(|| Rc::clone(key)))? {
            Value::Array(keys) if keys.is_empty() => continue,
            Value::Array(keys) => keys,
            key => vec![key],
        };
        let new_item = optional(expander, fields, "itemTransform", &scope)?;
        for key in keys {
            let Value::String(key) = key else {
                return Err(mismatch("a string or a list of them", &key).in_field("keyTransform"));
            };
            object.insert(key, expander.budget.copy(new_item.as_ref().unwrap_or(item))?);
        }
    }
    Ok(if entries.is_object { object.into() } else { list.into() })
}

fn process(expander: &mut Expander, fields: &Fields, outer: &Scope) -> Result<Value> {
    let entries = Entries::new(expander, fields, ["dictionary", "keyName", "itemName"], outer)?;
    let value_name = name(fields, "valueName", "value")?;
    let mut value = require(expander, fields, "initialValue", outer)?;
    for pair in &entries.pairs {
        let mut scope = entries.scope(expander, pair, outer)?;
        expander.budget.spend(value_name.len())?;
        scope.bind(value_name, value)?;
        value = require(expander, fields, "transform", &scope)?;
    }
    expander.budget.own(value)
}

fn foreach(expander: &mut Expander, fields: &Fields, outer: &Scope) -> Result<Value> {
    let entries = Entries::new(expander, fields, ["from", "key", "item"], outer)?;
    let mut wanted = match optional(expander, fields, "top", outer)? {
        Some(top) => top.as_u64().ok_or_else(|| mismatch("a count", &top).in_field("top"))?,
        None => u64::MAX,
    };
    let mut whole = None;
    for pair @ [key, item] in &entries.pairs {
        if wanted == 0 {
            break;
        }
        let scope = entries.scope(expander, pair, outer)?;
        match optional(expander, fields, "where", &scope)?.as_deref() {
            None | Some(Value::Bool(true)) => wanted -= 1,
            Some(Value::Bool(false)) => continue,
            Some(other) => return Err(mismatch("a boolean", other).in_field("where")),
        }
        let part = match (optional(expander, fields, "use", &scope)?, key.as_str()) {
            (Some(part), _) if part.is_array() || part.is_object() => expander.budget.own(part)?,
            (Some(part), _) => return Err(mismatch("a list or an object", &part).in_field("use")),
            (None, Some(key)) => {
                expander.budget.spend(OBJECT_BYTES)?;
                Value::from_iter([(key, expander.budget.copy(item)?)])
            }
            (None, None) => vec![expander.budget.copy(item)?].into(),
        };
        match &mut whole {
            Some(whole) => append(whole, part).map_err(|error| error.in_field("use"))?,
            None => whole = Some(part),
        }
    }
    if let Some(whole) = whole {
        return Ok(whole);
    }
    let fallback = optional(expander, fields, "noMatchResult", outer)?;
    fallback.map_or(Ok(entries.empty()), |fallback| expander.budget.own(fallback))
}

fn optional(
    expander: &mut Expander,
    fields: &Fields,
    label: &str,
    scope: &Scope,
) -> Result<Option<Rc<Value>>> {
    let value = fields.get(label).map(|value| expander.expand(value, scope));
    value.transpose().map_err(|error| error.in_field(label))
}

fn require(
    expander: &mut Expander,
    fields: &Fields,
    label: &str,
    scope: &Scope,
) -> Result<Rc<Value>> {
    optional(expander, fields, label, scope)?.ok_or_else(|| Arguments::missing(label))
}

/// The name of one of the loop's variables.
fn name<'a>(fields: &'a Fields, label: &str, default: &'a str) -> Result<&'a str> {
    let Some(name) = fields.get(label) else { return Ok(default) };
    name.as_str().ok_or_else(|| mismatch("a string", name).in_field(label))
}
