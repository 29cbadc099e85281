//! A JSON value that knows its path, so that an error can say where it is.

use std::ops::RangeInclusive;

use serde_json_lenient::Value;

use crate::topology::ConfigError;

/// The result of reading any part of the file.
pub type Result<T> = std::result::Result<T, ConfigError>;

/// Every value below a node has a copy of its path.
const MAX_PATH_BYTES: usize = 200;

/// A JSON value, with its path from the top of the file.
#[derive(Clone)]
pub struct Node<'j> {
    pub value: &'j Value,
    pub path: String,
}

impl<'j> Node<'j> {
    pub fn top(value: &'j Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn error(&self, cause: impl ToString) -> ConfigError {
        ConfigError::new(if self.path.is_empty() { "the top level" } else { &self.path }, cause)
    }

    pub fn get(&self, field: &str) -> Option<Self> {
        self.value.get(field).map(|value| self.field(field, value))
    }

    pub fn require(&self, field: &str) -> Result<Self> {
        self.get(field).ok_or_else(|| self.error(format!("it needs {field:?}")))
    }

    pub fn optional<T>(
        &self,
        field: &str,
        read: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(field).as_ref().map(read).transpose()
    }

    pub fn require_either(&self, first: &str, second: &str) -> Result<()> {
        match self.get(first).or_else(|| self.get(second)) {
            Some(_) => Ok(()),
            None => Err(self.error(format!("it needs {first:?} or {second:?}"))),
        }
    }

    pub fn entries(&self) -> Result<Vec<(&'j str, Self)>> {
        let object = self.value.as_object().ok_or_else(|| self.mismatch("an object"))?;
        Ok(object.iter().map(|(field, value)| (&field[..], self.field(field, value))).collect())
    }

    pub fn items(&self) -> Result<Vec<Self>> {
        let list = self.value.as_array().ok_or_else(|| self.mismatch("a list"))?;
        let item = |(index, value)| Self { value, path: format!("{}[{index}]", self.path) };
        Ok(list.iter().enumerate().map(item).collect())
    }

    pub fn list_of<T>(&self, read: impl FnMut(&Self) -> Result<T>) -> Result<Vec<T>> {
        self.items()?.iter().map(read).collect()
    }

    pub fn text(&self) -> Result<&'j str> {
        self.value.as_str().ok_or_else(|| self.mismatch("a string"))
    }

    pub fn switch(&self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.mismatch("true or false"))
    }

    pub fn number(&self) -> Result<f64> {
        self.value
            .as_f64()
            .filter(|&number| number >= 0.0)
            .ok_or_else(|| self.mismatch("a number, 0 or more"))
    }

    pub fn positive(&self) -> Result<f64> {
        let number = self.value.as_f64().filter(|&number| number > 0.0);
        number.ok_or_else(|| self.mismatch("a number above 0"))
    }

    pub fn fraction(&self) -> Result<f64> {
        let number = self.value.as_f64().filter(|number| (0.0..=1.0).contains(number));
        number.ok_or_else(|| self.mismatch("a number from 0 to 1"))
    }

    pub fn integer(&self, range: RangeInclusive<i64>) -> Result<i64> {
        let integer = self.value.as_i64().filter(|integer| range.contains(integer));
        integer.ok_or_else(|| {
            self.mismatch(&format!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    pub fn unsigned(&self) -> Result<u32> {
        self.integer(0..=u32::MAX.into()).map(|integer| integer as u32)
    }

    pub fn pair<T: PartialOrd>(
        &self,
        read: impl FnMut(&Self) -> Result<T>,
    ) -> Result<RangeInclusive<T>> {
        match <[T; 2]>::try_from(self.list_of(read)?) {
            Ok([first, last]) if first <= last => Ok(first..=last),
            _ => Err(self.mismatch("two numbers, the lower first")),
        }
    }

    fn mismatch(&self, expected: &str) -> ConfigError {
        self.error(format!("it must be {expected}"))
    }

    fn field(&self, field: &str, value: &'j Value) -> Self {
        let separator = if self.path.is_empty() { "" } else { "." };
        let mut path = format!("{}{separator}{}", self.path, field.escape_debug());
        if path.len() > MAX_PATH_BYTES {
            path = format!("...{}", &path[path.ceil_char_boundary(path.len() - MAX_PATH_BYTES)..]);
        }
        Self { value, path }
    }
}
