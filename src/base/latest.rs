//! A value that one thread replaces now and then, and that others read without a lock.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

/// The current value, with a version that tells readers when to fetch it again.
#[derive(Default)]
pub struct Latest<T> {
    version: AtomicU64,
    value: Mutex<Arc<T>>,
}

/// A reader's copy of a [`Latest`].
pub struct LatestCopy<T> {
    version: u64,
    value: Arc<T>,
}

impl<T> Latest<T> {
    pub fn snapshot(&self) -> LatestCopy<T> {
        let value = self.value.lock();
        LatestCopy { version: self.version.load(Acquire), value: Arc::clone(&value) }
    }

    /// Publishes a value that cannot be compared.
    pub fn replace(&self, new: T) {
        let mut value = self.value.lock();
        *value = Arc::new(new);
        self.version.fetch_add(1, Release);
    }
}

impl<T: PartialEq> Latest<T> {
    /// An equal value disturbs no reader.
    pub fn publish(&self, new: T) {
        let mut value = self.value.lock();
        if **value != new {
            *value = Arc::new(new);
            self.version.fetch_add(1, Release);
        }
    }
}

impl<T> LatestCopy<T> {
    /// Takes the lock only if the value has been replaced, and returns whether it has.
    #[inline]
    pub fn refresh(&mut self, latest: &Latest<T>) -> bool {
        let is_outdated = latest.version.load(Acquire) != self.version;
        if is_outdated {
            *self = latest.snapshot();
        }
        is_outdated
    }

    pub fn share(&self) -> Arc<T> {
        Arc::clone(&self.value)
    }
}

impl<T> Clone for LatestCopy<T> {
    fn clone(&self) -> Self {
        Self { version: self.version, value: self.share() }
    }
}

impl<T> Deref for LatestCopy<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}
