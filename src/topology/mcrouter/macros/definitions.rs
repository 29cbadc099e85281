//! What `macroDef` and `constDef` define.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use serde_json_lenient::{Map, Value};

use super::error::{Error, Result};
use super::scope::Memo;
use super::values::mismatch;

/// The file's macros and constants. A later definition replaces an earlier one.
#[derive(Default)]
pub struct Definitions {
    pub macros: HashMap<String, Rc<Macro>>,
    pub constants: HashMap<String, Rc<Constant>>,
}

/// A `macroDef`.
pub struct Macro {
    pub parameters: Vec<Parameter>,
    pub result: Value,
}

/// One of a macro's `params`.
pub struct Parameter {
    pub name: String,
    pub is_required: bool,
    /// As in mcrouter, it is used as it is written, and not expanded.
    pub default: Option<Rc<Value>>,
}

/// A `constDef`, or a predefined constant.
pub struct Constant {
    pub result: Value,
    pub memo: Memo,
}

impl Definitions {
    pub fn add(&mut self, name: &str, mut definition: Value) -> Result<()> {
        let Value::Object(fields) = &mut definition else {
            return Err(mismatch("a macroDef or a constDef", &definition));
        };
        let result = fields.remove("result").ok_or_else(|| Error::new("it needs \"result\""))?;
        match fields.get("type").and_then(Value::as_str) {
            Some("constDef") => self.add_constant(name, result),
            Some("macroDef") => {
                let parameters = fields.get("params").map_or(Ok(Vec::new()), parameters);
                let parameters = parameters.map_err(|error| error.in_field("params"))?;
                self.macros.insert(name.into(), Rc::new(Macro { parameters, result }));
            }
            _ => return Err(Error::new("its \"type\" must be \"macroDef\" or \"constDef\"")),
        }
        Ok(())
    }

    pub fn add_constant(&mut self, name: &str, result: Value) {
        self.constants.insert(name.into(), Rc::new(Constant { result, memo: Memo::default() }));
    }
}

fn parameters(list: &Value) -> Result<Vec<Parameter>> {
    let list = list.as_array().ok_or_else(|| mismatch("a list", list))?;
    let (mut parameters, mut names) = (Vec::<Parameter>::new(), BTreeSet::new());
    for (index, entry) in list.iter().enumerate() {
        let parameter = match entry {
            Value::String(name) => {
                Parameter { name: name.clone(), is_required: true, default: None }
            }
            Value::Object(fields) => parameter(fields).map_err(|error| error.in_item(index))?,
            other => return Err(mismatch("a name or an object", other).in_item(index)),
        };
        if parameter.is_required && parameters.last().is_some_and(|last| !last.is_required) {
            return Err(Error::new("it must be optional, as the one before it is").in_item(index));
        }
        if !names.insert(parameter.name.clone()) {
            return Err(Error::new("two parameters have this name").in_item(index));
        }
        parameters.push(parameter);
    }
    Ok(parameters)
}

fn parameter(fields: &Map<String, Value>) -> Result<Parameter> {
    let name = fields.get("name").and_then(Value::as_str);
    let name = name.ok_or_else(|| Error::new("it needs a \"name\", which is a string"))?;
    let default = fields.get("default");
    let is_optional = match fields.get("optional") {
        None => default.is_some(),
        Some(Value::Bool(false)) if default.is_some() => {
            return Err(Error::new("it has a default, so it is optional"));
        }
        Some(Value::Bool(is_optional)) => *is_optional,
        Some(other) => return Err(mismatch("true or false", other).in_field("optional")),
    };
    let default = default.filter(|default| !default.is_null()).cloned().map(Rc::new);
    Ok(Parameter { name: name.into(), is_required: !is_optional, default })
}
