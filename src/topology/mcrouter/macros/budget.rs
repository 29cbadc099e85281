//! The bound on an expansion's memory and time. It counts work and reads no clock, so that a file
//! which loads on one machine loads on all.

use std::rc::Rc;

use serde_json_lenient::Value;

use super::error::{Error, Result};

/// Nothing is given back when a value is dropped, so this bounds the time too.
const MAX_BYTES: usize = 256 << 20;
/// Roughly what a value takes. Each step of expansion costs as much.
pub const VALUE_BYTES: usize = 64;
/// The smallest node of an object's B-tree.
pub const OBJECT_BYTES: usize = 640;
/// Below the JSON parser's limit, which the result has to pass.
const MAX_VALUE_DEPTH: usize = 100;

/// Counts the bytes that an expansion has made, copied or scanned.
#[derive(Default)]
pub struct Budget {
    spent_bytes: usize,
}

impl Budget {
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent_bytes = self.spent_bytes.saturating_add(bytes);
        if self.spent_bytes > MAX_BYTES {
            let megabytes = MAX_BYTES >> 20;
            return Err(Error::limit(format!("the macros make or copy more than {megabytes} MB")));
        }
        Ok(())
    }

    /// Pays for one pass over a value, and refuses one that is nested too deeply.
    pub fn scan(&mut self, value: &Value) -> Result<()> {
        self.scan_at(value, 0)
    }

    pub fn copy(&mut self, value: &Value) -> Result<Value> {
        self.scan(value).map(|()| value.clone())
    }

    /// Copies the value only if a variable still has it.
    pub fn own(&mut self, value: Rc<Value>) -> Result<Value> {
        Rc::try_unwrap(value).or_else(|shared| self.copy(&shared))
    }

    fn scan_at(&mut self, value: &Value, depth: usize) -> Result<()> {
        if depth > MAX_VALUE_DEPTH {
            return Err(Error::limit(format!("a value is nested over {MAX_VALUE_DEPTH} deep")));
        }
        self.spend(VALUE_BYTES)?;
        match value {
            Value::String(text) => self.spend(text.len()),
            Value::Array(items) => items.iter().try_for_each(|item| self.scan_at(item, depth + 1)),
            Value::Object(fields) => {
                self.spend(OBJECT_BYTES)?;
                fields.iter().try_for_each(|(key, field)| {
                    self.spend(VALUE_BYTES + key.len())?;
                    self.scan_at(field, depth + 1)
                })
            }
            _ => Ok(()),
        }
    }
}
