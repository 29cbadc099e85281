//! Walks a value, and replaces its calls and substitutions.

use std::collections::HashMap;
use std::rc::Rc;

use serde_json_lenient::{Map, Value};

use super::budget::{Budget, OBJECT_BYTES, VALUE_BYTES};
use super::call::{Arguments, Call};
use super::definitions::{Definitions, Macro};
use super::error::{Error, Result, shortened};
use super::scope::{Memo, Scope, Variable};
use super::values::{kind, mismatch};
use super::{MacroHost, builtins, loops, syntax};

/// mcrouter's limit. A value counts one level, and a string in it another.
const MAX_DEPTH: usize = 250;

/// The state of one file's expansion.
pub struct Expander<'h> {
    pub budget: Budget,
    pub host: &'h mut dyn MacroHost,
    pub host_id: u64,
    /// Each path is imported once.
    pub imports: HashMap<String, Rc<Memo>>,
    definitions: Definitions,
    depth: usize,
}

impl<'h> Expander<'h> {
    pub fn new(constants: Map<String, Value>, host_id: u64, host: &'h mut dyn MacroHost) -> Self {
        let (budget, imports, mut definitions) = <(Budget, _, Definitions)>::default();
        constants.into_iter().for_each(|(name, value)| definitions.add_constant(&name, value));
        Self { budget, host, host_id, imports, definitions, depth: 0 }
    }

    pub fn expand_file(mut self, mut file: Value) -> Result<Value> {
        if let Some(macros) = file.as_object_mut().and_then(|top| top.remove("macros")) {
            self.define(&macros).map_err(|error| error.in_field("macros"))?;
        }
        let expanded = self.expand_owned(&file, &Scope::default())?;
        Budget::default().scan(&expanded)?;
        Ok(expanded)
    }

    /// `section` expands to an object of definitions, or to a list of such sections.
    fn define(&mut self, section: &Value) -> Result<()> {
        match self.expand_owned(section, &Scope::default())? {
            Value::Object(fields) => fields.into_iter().try_for_each(|(name, definition)| {
                self.definitions.add(&name, definition).map_err(|error| error.in_field(&name))
            }),
            Value::Array(sections) => sections.iter().enumerate().try_for_each(|(index, inner)| {
                self.nested(|this| this.define(inner)).map_err(|error| error.in_item(index))
            }),
            other => Err(mismatch("an object or a list", &other)),
        }
    }

    /// The result is shared with the variable that it came from, if any.
    pub fn expand(&mut self, value: &Value, scope: &Scope) -> Result<Rc<Value>> {
        self.nested(|this| match value {
            Value::String(text) => this.expand_text(text, scope),
            Value::Object(fields) => this.expand_object(fields, scope),
            Value::Array(items) => {
                let expand = |(index, item)| {
                    this.expand_owned(item, scope).map_err(|error| error.in_item(index))
                };
                items.iter().enumerate().map(expand).collect::<Result<Value>>().map(Rc::new)
            }
            plain => Ok(Rc::new(plain.clone())),
        })
    }

    pub fn expand_owned(&mut self, value: &Value, scope: &Scope) -> Result<Value> {
        let expanded = self.expand(value, scope)?;
        self.budget.own(expanded)
    }

    pub fn expand_text(&mut self, text: &str, scope: &Scope) -> Result<Rc<Value>> {
        self.budget.spend(text.len())?;
        self.nested(|this| {
            let Some(call) = text.strip_prefix('@') else { return this.substitute(text, scope) };
            let (name, arguments) = syntax::split_call(call)?;
            let name = this.substitute(name, scope)?;
            let name = name.as_str().ok_or_else(|| mismatch("a macro's name", &name))?;
            this.call(name, Arguments::Inline(&arguments), scope)?
                .ok_or_else(|| Error::new(format!("there is no macro \"{}\"", shortened(name))))
        })
    }

    pub fn is_defined(&mut self, name: &str, scope: &Scope) -> Result<bool> {
        Ok(self.holder_of(name, scope)?.is_some() || self.definitions.constants.contains_key(name))
    }

    fn nested<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.budget.spend(VALUE_BYTES)?;
        if self.depth == MAX_DEPTH {
            let cause = format!("macros are nested over {MAX_DEPTH} deep; does one call itself?");
            return Err(Error::limit(cause));
        }
        self.depth += 1;
        let result = step(self);
        self.depth -= 1;
        result
    }

    fn expand_object(&mut self, fields: &Map<String, Value>, outer: &Scope) -> Result<Rc<Value>> {
        let Some(vars) = fields.get("vars") else { return self.expand_fields(fields, outer) };
        let vars = vars.as_object().ok_or_else(|| mismatch("an object", vars).in_field("vars"))?;
        self.budget.spend(OBJECT_BYTES + vars.len() * VALUE_BYTES)?;
        let mut scope = Scope::inside(outer);
        for (name, source) in vars {
            scope.variables.insert(name, Variable::Lazy(source, Memo::default()));
        }
        // A mistake in a variable is an error even if nothing uses it.
        vars.keys().try_for_each(|name| self.look_up(name, &scope).map(drop))?;
        self.expand_fields(fields, &scope)
    }

    /// An object is a call if its `type` names a macro.
    fn expand_fields(&mut self, fields: &Map<String, Value>, scope: &Scope) -> Result<Rc<Value>> {
        let name = fields.get("type").map(|name| self.expand(name, scope)).transpose();
        let name = name.map_err(|error| error.in_field("type"))?;
        match name.as_deref().and_then(Value::as_str) {
            Some("macroDef" | "constDef") => {
                fields.values().try_for_each(|field| self.budget.scan(field))?;
                self.budget.spend(OBJECT_BYTES + fields.keys().map(String::len).sum::<usize>())?;
                return Ok(Rc::new(fields.clone().into()));
            }
            Some(name) => {
                if let Some(run) = loops::named(name) {
                    let result = run(self, fields, scope);
                    return result.map(Rc::new).map_err(|error| error.in_macro(name));
                }
                if let Some(result) = self.call(name, Arguments::Named(fields), scope)? {
                    return Ok(result);
                }
            }
            None => {}
        }
        self.budget.spend(OBJECT_BYTES)?;
        let mut expanded = Map::new();
        for (key, field) in fields.iter().filter(|(key, _)| *key != "vars") {
            let (key, field) =
                self.expand_entry(key, field, scope).map_err(|error| error.in_field(key))?;
            expanded.insert(key, field);
        }
        Ok(Rc::new(expanded.into()))
    }

    fn expand_entry(&mut self, key: &str, field: &Value, scope: &Scope) -> Result<(String, Value)> {
        let key = self.expand_text(key, scope)?;
        match self.budget.own(key)? {
            Value::String(key) => Ok((key, self.expand_owned(field, scope)?)),
            other => Err(Error::new(format!("a key must be a string, not {}", kind(&other)))),
        }
    }

    /// `None` if no macro has this name.
    fn call(&mut self, name: &str, given: Arguments, scope: &Scope) -> Result<Option<Rc<Value>>> {
        self.budget.spend(name.len())?;
        let result = match (self.definitions.macros.get(name).cloned(), builtins::named(name)) {
            (Some(definition), _) => self.call_defined(&definition, given, scope),
            (None, Some(built_in)) => Call::run(built_in, self, given, scope),
            (None, None) => return Ok(None),
        };
        result.map(Some).map_err(|error| error.in_macro(name))
    }

    fn call_defined(
        &mut self,
        called: &Macro,
        given: Arguments,
        outer: &Scope,
    ) -> Result<Rc<Value>> {
        given.check_count(called.parameters.len())?;
        let mut scope = Scope::default();
        for (index, parameter) in called.parameters.iter().enumerate() {
            let name = &parameter.name[..];
            self.budget.spend(VALUE_BYTES + name.len())?;
            match given.expand(index, name, self, outer)?.or_else(|| parameter.default.clone()) {
                Some(value) => scope.bind(name, value)?,
                None if parameter.is_required => return Err(Arguments::missing(name)),
                None => {}
            }
        }
        self.expand(&called.result, &scope)
    }

    /// A string that is one `%name%` becomes that value, whatever its type.
    fn substitute(&mut self, mut text: &str, scope: &Scope) -> Result<Rc<Value>> {
        let mut output = String::new();
        while let Some(opened) = syntax::take_until_percent(text, &mut output) {
            let mut name = String::new();
            text = syntax::take_until_percent(opened, &mut name)
                .ok_or_else(|| Error::new(r"a % is not closed; for the sign itself, write \\%"))?;
            let value = self.look_up(&name, scope)?;
            if output.is_empty() && text.is_empty() {
                return Ok(value);
            }
            let part = value.as_str().ok_or_else(|| {
                mismatch("a string, since it is put inside one", &value).in_variable(&name)
            })?;
            self.budget.spend(part.len())?;
            output.push_str(part);
        }
        Ok(Rc::new(output.into()))
    }

    fn look_up(&mut self, name: &str, scope: &Scope) -> Result<Rc<Value>> {
        let value = if let Some(holder) = self.holder_of(name, scope)? {
            match &holder.variables[name] {
                Variable::Expanded(value) => Ok(Rc::clone(value)),
                Variable::Lazy(source, memo) => memo.get_or_expand(|| self.expand(source, holder)),
            }
        } else if let Some(constant) = self.definitions.constants.get(name).cloned() {
            constant.memo.get_or_expand(|| self.expand(&constant.result, &Scope::default()))
        } else {
            let name = shortened(name);
            return Err(Error::new(format!("there is no parameter or constant \"{name}\"")));
        };
        value.map_err(|error| error.in_variable(name))
    }

    fn holder_of<'s>(&mut self, name: &str, scope: &'s Scope) -> Result<Option<&'s Scope<'s>>> {
        for scope in scope.chain() {
            self.budget.spend(size_of::<Scope>() + name.len())?;
            if scope.variables.contains_key(name) {
                return Ok(Some(scope));
            }
        }
        Ok(None)
    }
}
