//! The defaults that a container's image or a service's unit chooses, and that a flag overrides.

use std::env::{self, VarError};
use std::time::Duration;

use clap::ArgMatches;
use clap::error::ErrorKind;
use clap::parser::ValueSource;

use super::options::Options;

const LISTEN: &str = "LOOKASIDE_LISTEN";
const NO_PIN: &str = "LOOKASIDE_NO_PIN";

/// Not clap's `env`, which takes a variable for a given flag, so that it would conflict with `--cpus`.
pub fn apply(options: &mut Options, matches: &ArgMatches) -> Result<(), clap::Error> {
    let is_given = |id| matches.value_source(id) == Some(ValueSource::CommandLine);
    if !is_given("listen")
        && let Some(addresses) = variable(LISTEN)?
    {
        options.listen = vec![addresses];
    }
    if options.cpus.is_none() && !options.no_pin {
        options.no_pin = match variable(NO_PIN)?.as_deref() {
            None | Some("0" | "false") => false,
            Some("1" | "true") => true,
            Some(_) => return Err(invalid(NO_PIN, "1 or 0")),
        };
    }
    // A pipeline delivers the deletes that the cache has missed.
    if options.restart.cold_after_downtime
        && !is_given("max_downtime")
        && !options.pipeline.is_wanted()
    {
        options.restart.max_downtime = Duration::ZERO;
    }
    Ok(())
}

/// An empty one counts as unset, because a container can empty its image's variable but not remove it.
fn variable(name: &str) -> Result<Option<String>, clap::Error> {
    match env::var(name) {
        Ok(value) => Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(invalid(name, "UTF-8")),
    }
}

fn invalid(name: &str, expected: &str) -> clap::Error {
    clap::Error::raw(ErrorKind::InvalidValue, format!("the variable {name} must be {expected}\n"))
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    #[test]
    fn items_outlive_downtime_if_the_operator_says_so_or_a_database_is_followed() {
        for (flags, seconds) in [
            ("", 10),
            ("--cold-after-downtime", 0),
            ("--cold-after-downtime --max-downtime 10s", 10),
            ("--cold-after-downtime --config a.toml", 0),
            ("--cold-after-downtime --config a.toml --state-dir state", 10),
            ("--cold-after-downtime --follow mysql://db --state-dir state", 10),
            ("--cold-after-downtime --follow mysql://db --max-downtime 0", 0),
        ] {
            let command =
                Options::augment_args(clap::Command::new("lookaside").no_binary_name(true));
            let matches = command.get_matches_from(flags.split_whitespace());
            let options = Options::from_matches(&matches).unwrap();
            assert_eq!(options.restart.max_downtime.as_secs(), seconds, "{flags}");
        }
    }
}
