//! The arguments of a call, which are expanded only when the macro asks for them.

use std::rc::Rc;

use serde_json_lenient::{Map, Value};

use super::error::{Error, Result};
use super::expander::Expander;
use super::scope::Scope;
use super::values::mismatch;

/// A call's arguments, as they are written.
#[derive(Clone, Copy)]
pub enum Arguments<'a> {
    /// `"@name(a, b)"`
    Inline(&'a [&'a str]),
    /// `{"type": "name", "A": ..., "B": ...}`
    Named(&'a Map<String, Value>),
}

impl Arguments<'_> {
    pub fn missing(name: &str) -> Error {
        Error::new("this argument is missing").in_field(name)
    }

    pub fn check_count(self, most: usize) -> Result<()> {
        match self {
            Self::Inline(list) if list.len() > most => {
                Err(Error::new(format!("it takes at most {most} arguments, not {}", list.len())))
            }
            _ => Ok(()),
        }
    }

    /// The argument for the parameter that has this place and name, if it was given.
    pub fn expand(
        self,
        index: usize,
        name: &str,
        expander: &mut Expander,
        scope: &Scope,
    ) -> Result<Option<Rc<Value>>> {
        let value = match self {
            Self::Inline(list) => list.get(index).map(|text| expander.expand_text(text, scope)),
            Self::Named(fields) => fields.get(name).map(|value| expander.expand(value, scope)),
        };
        value.transpose().map_err(|error| error.in_field(name))
    }

    fn has(self, index: usize, name: &str) -> bool {
        match self {
            Self::Inline(list) => index < list.len(),
            Self::Named(fields) => fields.contains_key(name),
        }
    }
}

/// A macro that needs no definition.
#[derive(Clone, Copy)]
pub struct BuiltIn {
    /// There is at least one.
    pub parameters: &'static [&'static str],
    /// How many of the parameters, from the first, must be given.
    pub required: usize,
    pub run: fn(&mut Call) -> Result<Value>,
}

/// A call of a built-in. Its methods take the index of a parameter.
pub struct Call<'a, 'h> {
    pub expander: &'a mut Expander<'h>,
    pub scope: &'a Scope<'a>,
    parameters: &'static [&'static str],
    given: Arguments<'a>,
}

impl<'a, 'h> Call<'a, 'h> {
    pub fn run(
        BuiltIn { parameters, required, run }: BuiltIn,
        expander: &'a mut Expander<'h>,
        given: Arguments<'a>,
        scope: &'a Scope<'a>,
    ) -> Result<Rc<Value>> {
        given.check_count(parameters.len())?;
        if let Some(index) = (0..required).find(|&index| !given.has(index, parameters[index])) {
            return Err(Arguments::missing(parameters[index]));
        }
        run(&mut Self { expander, scope, parameters, given }).map(Rc::new)
    }

    pub fn has(&self, index: usize) -> bool {
        self.given.has(index, self.parameters[index])
    }

    /// For a built-in that looks at only a part of the value, since the rest is not paid for.
    pub fn peek(&mut self, index: usize) -> Result<Rc<Value>> {
        let name = self.parameters[index];
        let value = self.given.expand(index, name, self.expander, self.scope)?;
        value.ok_or_else(|| Arguments::missing(name))
    }

    /// For a built-in that hands the value on without reading it.
    pub fn pass(&mut self, index: usize) -> Result<Value> {
        let value = self.peek(index)?;
        self.expander.budget.own(value)
    }

    pub fn value(&mut self, index: usize) -> Result<Value> {
        let value = self.peek(index)?;
        self.expander.budget.scan(&value)?;
        Ok(Rc::unwrap_or_clone(value))
    }

    pub fn integer(&mut self, index: usize) -> Result<i64> {
        let value = self.peek(index)?;
        value.as_i64().ok_or_else(|| self.mismatch(index, "an integer, such as @int(1)", &value))
    }

    pub fn switch(&mut self, index: usize) -> Result<bool> {
        let value = self.peek(index)?;
        value.as_bool().ok_or_else(|| self.mismatch(index, "a boolean, such as @bool(1)", &value))
    }

    pub fn text(&mut self, index: usize) -> Result<String> {
        match self.value(index)? {
            Value::String(text) => Ok(text),
            other => Err(self.mismatch(index, "a string", &other)),
        }
    }

    pub fn list(&mut self, index: usize) -> Result<Vec<Value>> {
        match self.value(index)? {
            Value::Array(items) => Ok(items),
            other => Err(self.mismatch(index, "a list", &other)),
        }
    }

    pub fn object(&mut self, index: usize) -> Result<Map<String, Value>> {
        match self.value(index)? {
            Value::Object(fields) => Ok(fields),
            other => Err(self.mismatch(index, "an object", &other)),
        }
    }

    pub fn mismatch(&self, index: usize, expected: &str, found: &Value) -> Error {
        mismatch(expected, found).in_field(self.parameters[index])
    }
}
