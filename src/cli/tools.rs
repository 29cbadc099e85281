//! The subcommands, which serve nothing.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::Subcommand;
use clap_complete::Shell;

use super::keys::KeyTool;
use super::top;
use crate::server::StartError;

const TOOLS: &str = "`lookaside get`, `set` and `delete` work on one key, and `lookaside why` tells \
    where it is or why it is gone. `lookaside top` shows servers or a pool live, and `lookaside \
    completions` prints the completions for a shell. Each takes --help.";

/// A subcommand.
#[derive(Subcommand)]
pub enum Tool {
    #[command(flatten)]
    Key(Box<KeyTool>),
    /// Show servers or a pool live: rates, memory, key families and hot keys
    Top(Box<top::TopOptions>),
    /// Print the completions for a shell
    Completions { shell: Shell },
    /// Print the manual page, in roff
    Manual,
}

impl Tool {
    /// `command` describes the whole command line.
    pub fn run(self, mut command: clap::Command) -> Result<ExitCode, StartError> {
        let mut text = Vec::new();
        let outcome = match self {
            Self::Key(tool) => return tool.run(),
            Self::Top(options) => top::Top::start(*options)?.run(),
            Self::Completions { shell } => {
                clap_complete::generate(shell, &mut command, "lookaside", &mut text);
                io::stdout().write_all(&text)
            }
            Self::Manual => {
                // Each would otherwise refer to a page of its own.
                let command = command.mut_subcommands(|tool| tool.hide(true)).after_help(TOOLS);
                clap_mangen::Man::new(command).render(&mut io::stdout())
            }
        };
        match outcome {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            outcome => outcome.map_err(StartError::system("write the output"))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
