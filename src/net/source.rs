//! Where the text of a topology comes from.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::{fs, io};

use md5::{Digest, Md5};

use crate::base::text_file;
use crate::base::time::since_1970;
use crate::router::ConfigOrigin;
use crate::topology::Format;

/// A topology's file, or its text given inline.
pub enum ConfigSource {
    File(PathBuf, Format),
    Inline { name: &'static str, text: Vec<u8>, format: Format },
}

/// A topology's text as it was read, with its format and its origin.
pub struct Document {
    pub text: String,
    pub format: Format,
    pub origin: ConfigOrigin,
}

/// A file's metadata, which differs when the file is written or replaced, or a link on the way to
/// it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint {
    identity: [u64; 3],
    times: [i64; 4],
}

impl ConfigSource {
    /// For the argument of `--config`.
    pub fn new(argument: &OsStr) -> Self {
        let bytes = argument.as_bytes();
        if bytes.trim_ascii().starts_with(b"{") {
            return Self::Inline { name: "--config", text: bytes.into(), format: Format::Mcrouter };
        }
        let path = Path::new(OsStr::from_bytes(bytes.strip_prefix(b"file:").unwrap_or(bytes)));
        let is_toml = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"));
        Self::file(path, if is_toml { Format::Deployment } else { Format::Mcrouter })
    }

    pub fn file(path: &Path, format: Format) -> Self {
        // A daemon leaves its directory.
        Self::File(path::absolute(path).unwrap_or_else(|_| path.into()), format)
    }

    pub fn name(&self) -> String {
        match self {
            Self::File(path, _) => path.to_string_lossy().replace(char::is_control, "?"),
            Self::Inline { name, .. } => (*name).into(),
        }
    }

    /// `None` unless the source is a file that can be read again, which a pipe cannot.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        let Self::File(path, _) = self else { return None };
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some(Fingerprint {
            identity: [file.dev(), file.ino(), file.len()],
            times: [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()],
        })
    }

    pub fn read(&self) -> io::Result<Document> {
        let (bytes, format) = match self {
            Self::File(path, format) => (text_file::read_bytes(path)?, *format),
            Self::Inline { text, format, .. } => (text.clone(), *format),
        };
        let text = text_file::decode(&bytes)?.into();
        let md5_digest = hex::encode(Md5::digest(&bytes));
        let origin = ConfigOrigin { file: self.name(), md5_digest, read_at: since_1970() };
        Ok(Document { text, format, origin })
    }
}
