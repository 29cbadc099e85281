//! The text that `--config` names.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{self, PathBuf};
use std::{fs, io};

use md5::{Digest, Md5};

use crate::router::Origin;
use crate::server::clock;
use crate::text_file;
use crate::topology::Format;

pub enum Source {
    File(PathBuf),
    Inline(Vec<u8>),
}

pub struct Document {
    pub text: String,
    pub format: Format,
    pub origin: Origin,
}

/// Differs when a file is written or replaced, or a link on the way to it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    identity: [u64; 3],
    times: [i64; 4],
}

impl Source {
    pub fn new(argument: &OsStr) -> Self {
        let bytes = argument.as_bytes();
        if bytes.trim_ascii().starts_with(b"{") {
            return Self::Inline(bytes.into());
        }
        let path = OsStr::from_bytes(bytes.strip_prefix(b"file:").unwrap_or(bytes));
        // A daemon leaves its directory.
        Self::File(path::absolute(path).unwrap_or_else(|_| path.into()))
    }

    pub fn name(&self) -> String {
        match self {
            Self::File(path) => path.to_string_lossy().replace(char::is_control, "?"),
            Self::Inline(_) => "--config".into(),
        }
    }

    /// `None` unless it is a file that can be read again, which a pipe cannot.
    pub fn stamp(&self) -> Option<Stamp> {
        let Self::File(path) = self else { return None };
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some(Stamp {
            identity: [file.dev(), file.ino(), file.len()],
            times: [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()],
        })
    }

    pub fn read(&self) -> io::Result<Document> {
        let (bytes, format) = match self {
            Self::File(path) => {
                let is_toml = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"));
                let format = if is_toml { Format::Deployment } else { Format::Mcrouter };
                (text_file::read_bytes(path)?, format)
            }
            Self::Inline(json) => (json.clone(), Format::Mcrouter),
        };
        let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
        if has_errors {
            tracing::warn!(
                "{} is not all UTF-8; a prefix with such bytes matches no key",
                self.name()
            );
        }
        let md5_digest = hex::encode(Md5::digest(&bytes));
        let origin = Origin { file: self.name(), md5_digest, read_at: clock::system_time().into() };
        Ok(Document { text: text.into_owned(), format, origin })
    }
}
