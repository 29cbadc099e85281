//! Where the text of a topology comes from.

use std::error::Error;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use md5::{Digest, Md5};

use super::fingerprint::Fingerprints;
use super::imports::Importer;
use crate::base::text_file;
use crate::base::time::since_1970;
use crate::router::{ConfigOrigin, ConfigSources, MAX_SHOWN_BYTES};
use crate::topology::{Environment, Format, expand_macros, indented_json};

/// A topology's file, or its text given inline.
pub enum ConfigSource {
    File(PathBuf, Format),
    Inline { name: &'static str, text: Vec<u8>, format: Format },
}

/// A topology's text with its macros expanded, its format and its origin.
pub struct Document {
    pub text: String,
    pub format: Format,
    pub origin: ConfigOrigin,
}

impl Document {
    /// Whether both were made from the same bytes, with the same result.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.text == other.text
            && self.origin.md5_digest == other.origin.md5_digest
            && self.origin.sources.imports == other.origin.sources.imports
    }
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

    /// A pipe cannot be read again, and inline text gives nothing new unless it imports files.
    pub fn is_worth_rereading(&self, fingerprints: &Fingerprints) -> bool {
        match self {
            Self::File(path, _) => path.is_file(),
            Self::Inline { .. } => *fingerprints != Fingerprints::default(),
        }
    }

    /// Also gives the files that it tried to read, since a change to any of them may mend an error.
    pub fn read(
        &self,
        environment: &Environment,
        working_directory: &Path,
    ) -> (Result<Document, String>, Fingerprints) {
        let (mut fingerprints, mut directory) = (Fingerprints::default(), working_directory);
        if let Self::File(path, _) = self {
            fingerprints.add(path);
            directory = path.parent().unwrap_or(directory);
        }
        let importer = Importer::new(directory, working_directory, &mut fingerprints);
        let document = self.document(environment, importer);
        (document.map_err(|error| format!("{}: {error}", self.name())), fingerprints)
    }

    fn document(
        &self,
        environment: &Environment,
        mut importer: Importer,
    ) -> Result<Document, Box<dyn Error>> {
        let (bytes, format) = match self {
            Self::File(path, format) => (text_file::read_bytes(path)?, *format),
            Self::Inline { text, format, .. } => (text.clone(), *format),
        };
        let (mut text, mut sources) = (text_file::decode(&bytes)?.to_owned(), Arc::default());
        if format == Format::Mcrouter {
            let inline_json = matches!(self, Self::Inline { .. }).then(|| text.clone());
            text = expand_macros(&text, environment, &mut importer)?;
            let preprocessed_json = indented_json(&text, MAX_SHOWN_BYTES);
            let imports = importer.md5_digests;
            sources = Arc::new(ConfigSources { inline_json, preprocessed_json, imports });
        }
        let md5_digest = hex::encode(Md5::digest(&bytes));
        let origin = ConfigOrigin { file: self.name(), md5_digest, read_at: since_1970(), sources };
        Ok(Document { text, format, origin })
    }
}
