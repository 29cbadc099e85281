//! An error in expansion, which gathers its path as it passes up through fields and calls.

use crate::topology::ConfigError;

const MAX_QUOTED_BYTES: usize = 200;
/// Of a longer path, only the two ends are shown.
const MAX_SHOWN_STEPS: usize = 16;

/// The result of expanding any part of the file.
pub type Result<T> = std::result::Result<T, Error>;

/// Why expansion failed, and where.
#[derive(Debug)]
pub struct Error {
    cause: String,
    /// The innermost first, each with the separator that goes before it.
    steps: Vec<String>,
    /// A bound was passed, which the `default` of an import must not hide.
    pub is_limit: bool,
}

impl Error {
    pub fn new(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), steps: Vec::new(), is_limit: false }
    }

    pub fn limit(cause: String) -> Self {
        Self { is_limit: true, ..Self::new(cause) }
    }

    pub fn in_field(self, name: &str) -> Self {
        self.within(format!(".{}", shortened(name)))
    }

    pub fn in_item(self, index: usize) -> Self {
        self.within(format!("[{index}]"))
    }

    pub fn in_macro(self, name: &str) -> Self {
        self.within(format!(" > @{}", shortened(name)))
    }

    pub fn in_variable(self, name: &str) -> Self {
        self.within(format!(" > %{}%", shortened(name)))
    }

    pub fn in_file(self, path: &str) -> Self {
        self.within(format!("({})", shortened(path)))
    }

    fn within(mut self, step: String) -> Self {
        self.steps.push(step);
        self
    }
}

impl From<Error> for ConfigError {
    fn from(Error { cause, mut steps, .. }: Error) -> Self {
        steps.reverse();
        if steps.len() > MAX_SHOWN_STEPS {
            let middle = MAX_SHOWN_STEPS / 2..steps.len() - MAX_SHOWN_STEPS / 2;
            steps.splice(middle, [" > ... ".into()]);
        }
        match steps.concat().trim_start_matches(['.', ' ', '>']) {
            "" => Self::new("the top level", cause),
            path => Self::new(path, cause),
        }
    }
}

/// Text from the file, made fit for one line of the log.
pub fn shortened(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(MAX_QUOTED_BYTES)];
    start.replace(char::is_control, "?") + if start.len() < text.len() { "..." } else { "" }
}
