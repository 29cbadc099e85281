//! The names that `%name%` can stand for.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::iter;
use std::rc::Rc;

use serde_json_lenient::Value;

use super::error::{Error, Result};

/// A value that is expanded once, when it is first used.
#[derive(Default)]
pub struct Memo {
    value: OnceCell<Rc<Value>>,
    is_expanding: Cell<bool>,
}

impl Memo {
    pub fn get_or_expand(&self, expand: impl FnOnce() -> Result<Rc<Value>>) -> Result<Rc<Value>> {
        if let Some(value) = self.value.get() {
            return Ok(Rc::clone(value));
        }
        if self.is_expanding.replace(true) {
            return Err(Error::new("it is defined in terms of itself"));
        }
        let value = expand();
        self.is_expanding.set(false);
        value.map(|value| Rc::clone(self.value.get_or_init(|| value)))
    }
}

/// What a name in a scope stands for.
pub enum Variable<'a> {
    /// An argument, or the key or item of a loop.
    Expanded(Rc<Value>),
    /// One of `vars`, which may use each other in any order.
    Lazy(&'a Value, Memo),
}

/// Local variables. A macro's body has no outer scope, so it sees none of its caller's.
#[derive(Default)]
pub struct Scope<'a> {
    pub variables: BTreeMap<&'a str, Variable<'a>>,
    pub outer: Option<&'a Scope<'a>>,
}

impl<'a> Scope<'a> {
    pub fn inside(outer: &'a Scope<'a>) -> Self {
        Self { variables: BTreeMap::new(), outer: Some(outer) }
    }

    pub fn bind(&mut self, name: &'a str, value: Rc<Value>) -> Result<()> {
        match self.variables.insert(name, Variable::Expanded(value)) {
            Some(_) => Err(Error::new("two variables have this name").in_variable(name)),
            None => Ok(()),
        }
    }

    /// This scope and those around it, the innermost first.
    pub fn chain(&self) -> impl Iterator<Item = &Scope<'a>> {
        iter::successors(Some(self), |scope| scope.outer)
    }
}
