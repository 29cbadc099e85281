//! Turns mcrouter's command line into lookaside's, before that is parsed.
//!
//! The flags that are ignored or refused never reach the parser, where their hundred names would
//! make abbreviations of memcached's flags ambiguous.

mod short;
mod table;

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;

use table::{Flag, Treatment};

/// `commandargs` shows no more of one value.
const MAX_SHOWN_CHARACTERS: usize = 1024;
/// mcrouter's switches set a variable, which for this one is true by default.
const INVERTED_SWITCH: &str = "disable-miss-on-get-errors";

/// What a command line has of mcrouter's flags.
#[derive(Default)]
pub struct McrouterFlags {
    /// Those that are in effect, with their values. Other flags may hold a password.
    pub shown: Vec<String>,
    pub ignored: Vec<String>,
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
}

impl McrouterFlags {
    /// Returns the arguments to parse. The program's name is not among either.
    pub fn translate(arguments: Vec<OsString>) -> (Vec<OsString>, Self) {
        let (mut flags, mut translated) = (Self::default(), Vec::new());
        let is_subcommand = arguments.first().is_some_and(|first| !is_flag(first));
        if is_subcommand {
            return (arguments, flags);
        }
        let has_config =
            arguments.iter().any(|it| long_flag(it).is_some_and(|it| it.0 == "config"));
        let mut rest = short::expand(arguments, &mut flags).into_iter().peekable();
        while let Some(argument) = rest.next() {
            let known = long_flag(&argument).and_then(|it| Some((it, table::find(it.0)?)));
            let Some(((name, attached), mut flag)) = known else {
                translated.push(argument);
                continue;
            };
            if has_config && matches!(name, "config-file" | "config-str") {
                flag.treatment = Treatment::Ignored;
            }
            let value = attached.map(OsString::from);
            let value = value.or_else(|| take_value(&mut rest, flag.is_switch));
            translated.extend(flags.treat(name, flag, value));
        }
        (translated, flags)
    }

    /// Returns the argument that stands for the flag, if any does.
    fn treat(&mut self, name: &str, flag: Flag, value: Option<OsString>) -> Option<OsString> {
        let text = value.as_deref().map(OsStr::to_string_lossy);
        let is_off = match text.as_deref().filter(|_| flag.is_switch).map(truth) {
            None => false,
            Some(Some(is_true)) => is_true == (name == INVERTED_SWITCH),
            Some(None) => {
                self.refusals.push(format!("the value of --{name} must be true or false"));
                return None;
            }
        };
        let has_value = |special: Option<&str>| special.is_some() && text.as_deref() == special;
        match flag.treatment {
            Treatment::Implemented { default, .. } if is_off || has_value(default) => {}
            Treatment::Implemented { name: own, .. } => {
                let mut argument = OsString::from(format!("--{own}"));
                let mut shown = format!("--{name}");
                if let Some((value, text)) = value.as_ref().zip(text).filter(|_| !flag.is_switch) {
                    // The name of the service is a constant for macros.
                    let start = if name == "service-name" { "=service-name:" } else { "=" };
                    argument.extend([OsStr::new(start), value]);
                    let printable = |it: char| if it.is_control() { ' ' } else { it };
                    shown.push('=');
                    shown.extend(text.chars().take(MAX_SHOWN_CHARACTERS).map(printable));
                }
                self.shown.push(shown);
                return Some(argument);
            }
            Treatment::Refused { feature, harmless } if !is_off && !has_value(harmless) => {
                let refusal = format!("--{name} asks for {feature}, which lookaside does not have");
                self.refusals.push(refusal);
            }
            Treatment::Refused { .. } | Treatment::Ignored => {
                self.ignored.push(format!("--{name}"))
            }
        }
        None
    }
}

/// The name, and any value after `=`.
fn long_flag(argument: &OsStr) -> Option<(&str, Option<&OsStr>)> {
    let mut parts = argument.as_bytes().strip_prefix(b"--")?.splitn(2, |&byte| byte == b'=');
    Some((str::from_utf8(parts.next()?).ok()?, parts.next().map(OsStr::from_bytes)))
}

/// A negative number is a value.
fn is_flag(argument: &OsStr) -> bool {
    matches!(argument.as_bytes(), [b'-', second, ..] if !second.is_ascii_digit())
}

fn take_value(
    rest: &mut Peekable<impl Iterator<Item = OsString>>,
    is_switch: bool,
) -> Option<OsString> {
    rest.next_if(|next| !is_switch && !is_flag(next))
}

fn truth(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_has_mcrouters_meaning_only_where_memcacheds_cannot_be_meant() {
        for (given, parsed) in [
            (
                "-f 1.25 -R 20 -t 200 -a 770 -L -r -I 2048",
                "-f 1.25 -R 20 -t 200 -a 770 -L -r -I 2048",
            ),
            ("top -f a -i 1", "top -f a -i 1"),
            (
                "-f a.json -t200 -R /a/b/ -a spool -r 50 -I 9 -L log -v 2 -n 0 -p 1,2",
                "--config-file=a.json --server-timeout=200 --route-prefix=/a/b/ --async-dir=spool \
                 --probe-timeout-initial=50 --keepalive-idle=9 --port=1,2",
            ),
            ("--config a -t 2 -a 770 -r -v -I 2m", "--config=a -t 2 -a 770 -r -v -I 2m"),
            (
                "--config a -K 3 -i 5 -I 9",
                "--config=a --keepalive-count=3 --keepalive-interval=5 --keepalive-idle=9",
            ),
            ("--config a --config-file b --stats-root --thread 2", "--config=a --thread 2"),
            ("--service-name web --config-params=", "--config-params=service-name:web"),
            ("--enable-flush-cmd=false --asynclog-disable=1", "--asynclog-disable"),
            ("--disable-miss-on-get-errors=false", "--disable-miss-on-get-errors"),
            ("--proxy-threads auto --proxy-threads 3 --listen-sock-fd -1", "--threads=3"),
        ] {
            let (arguments, flags) =
                McrouterFlags::translate(given.split(' ').map(OsString::from).collect());
            assert_eq!(arguments.join(OsStr::new(" ")), parsed);
            assert_eq!(flags.refusals, [""; 0], "{given}");
        }
    }
}
