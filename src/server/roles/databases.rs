//! Which databases are followed, from the flags and the deployment file, and with what passwords.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use crate::base::text_file;
use crate::invalidation::{Database, DatabaseName};
use crate::server::error::StartError;
use crate::topology::InvalidationConfig;

const PASSWORD_VARIABLE: &str = "LOOKASIDE_DATABASE_PASSWORD";
/// Each takes about ten threads, and a checkpoint's syncs during a takeover.
const MAX_DATABASES: usize = 16;

/// The databases to follow, by name.
pub type Databases = BTreeMap<DatabaseName, Database>;

/// The contents of each `--password-file`. A password is never given to another database.
pub struct Passwords(BTreeMap<DatabaseName, Vec<u8>>);

impl Passwords {
    /// Each argument is `[NAME=]FILE`.
    pub fn read(arguments: &[OsString]) -> Result<Self, StartError> {
        let read = |argument: &OsString| {
            let text = argument.to_string_lossy();
            let (name, rest) = DatabaseName::split(&text, '=');
            let path =
                Path::new(OsStr::from_bytes(&argument.as_bytes()[text.len() - rest.len()..]));
            let text = text_file::read(path).map_err(|error| {
                StartError::Config(format!("cannot read --password-file {path:?}: {error}"))
            })?;
            Ok((name, text.lines().next().unwrap_or_default().trim_end().into()))
        };
        arguments.iter().map(read).collect::<Result<_, _>>().map(Self)
    }

    fn of(&self, name: &DatabaseName) -> Option<Vec<u8>> {
        let suffix = name.given().map(|name| format!("_{}", name.to_ascii_uppercase()));
        let variable = format!("{PASSWORD_VARIABLE}{}", suffix.unwrap_or_default());
        self.0.get(name).cloned().or_else(|| env::var_os(variable).map(OsString::into_vec))
    }
}

/// A `--follow`, which is `[NAME=]URL`, takes the place of the file's database of that name.
pub fn choose(
    flags: &[String],
    file: &InvalidationConfig,
    passwords: &Passwords,
) -> Result<Databases, String> {
    let mut databases = of_file(file)?;
    let of_flag = |flag: &'_ String| match flag.split_once('=').filter(|it| !it.0.contains(':')) {
        Some((name, url)) => parse(name.trim().parse()?, url),
        None => parse(DatabaseName::default(), flag),
    };
    databases.extend(distinct(flags.iter().map(of_flag))?);
    if databases.is_empty() {
        return Err(
            "the pipeline needs --follow URL, or a database for this region in --config".into()
        );
    }
    check_together(&databases)?;
    for (name, database) in &mut databases {
        database.password = passwords.of(name).or(database.password.take());
    }
    Ok(databases)
}

pub fn of_file(file: &InvalidationConfig) -> Result<Databases, String> {
    let unnamed = file.database.iter().map(|url| parse(DatabaseName::default(), url));
    distinct(
        unnamed.chain(file.named_databases.iter().map(|(name, url)| parse(name.parse()?, url))),
    )
}

fn parse(name: DatabaseName, url: &str) -> Result<(DatabaseName, Database), String> {
    let database =
        Database::parse(url.trim(), name.given()).map_err(|cause| match name.given() {
            Some(name) => format!("the URL of the database {name}: {cause}"),
            None => format!("the database's URL: {cause}"),
        })?;
    Ok((name, database))
}

/// To drop one of two databases silently would leave its keys stale.
fn distinct(
    entries: impl Iterator<Item = Result<(DatabaseName, Database), String>>,
) -> Result<Databases, String> {
    let mut databases = Databases::new();
    for entry in entries {
        let (name, database) = entry?;
        if databases.insert(name.clone(), database).is_some() {
            let which = name.given().map_or("no name".into(), |name| format!("the name {name}"));
            return Err(format!(
                "two databases have {which}: give each its own, as in --follow shop=URL \
                 --invalidate 'shop:orders=order:{{id}}'"
            ));
        }
    }
    Ok(databases)
}

fn check_together(databases: &Databases) -> Result<(), String> {
    if databases.len() > MAX_DATABASES {
        return Err(format!("a process can follow at most {MAX_DATABASES} databases"));
    }
    for (index, (name, database)) in databases.iter().enumerate() {
        for (earlier_name, earlier) in databases.iter().take(index) {
            if let Some(setting) = database.conflict_with(earlier) {
                return Err(format!(
                    "the databases {earlier_name} and {name} are on one server, so each needs its own {setting}"
                ));
            }
        }
    }
    Ok(())
}
