//! The change from root to the user of `-u`.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;

use nix::unistd::{self, User};

use crate::base::directory::give_to;
use crate::server::config::Settings;
use crate::server::error::StartError;

/// As in memcached, `-u` means nothing unless the process is root.
pub fn user_to_become(name: Option<&str>) -> Result<Option<User>, StartError> {
    if !unistd::getuid().is_root() && !unistd::geteuid().is_root() {
        return Ok(None);
    }
    let name = name
        .ok_or_else(|| StartError::Usage("running as root needs -u, such as -u nobody".into()))?;
    let user = User::from_name(name).map_err(StartError::system("look up the user"))?;
    user.map(Some).ok_or_else(|| StartError::UnknownUser(name.into()))
}

/// Makes the directories that are missing, while the process may still be root.
pub fn make_directories(settings: &Settings, user: Option<&User>) -> Result<(), StartError> {
    let wanted = [
        ("--async-dir", settings.router.spool_directory()),
        ("--state-dir", settings.pipeline.state_dir.as_ref()),
    ];
    for (flag, path) in wanted {
        let Some(path) = path.filter(|path| !path.exists()) else { continue };
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| DirBuilder::new().mode(0o700).create(path))
            .and_then(|()| give_to(user, path))
            .map_err(StartError::directory(flag, path))?;
    }
    Ok(())
}

pub fn become_user(user: &User) -> Result<(), StartError> {
    if user.uid.is_root() {
        return Ok(());
    }
    unistd::setgroups(&[])
        .and_then(|()| unistd::setgid(user.gid))
        .and_then(|()| unistd::setuid(user.uid))
        .map_err(StartError::system("switch user"))
}
