//! The account that servers run under. PostgreSQL refuses to run as root.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::unistd::{Uid, User};

/// `nobody` when we are root; otherwise our own account serves.
fn stand_in() -> Option<User> {
    Uid::effective().is_root().then(|| {
        let user = User::from_name("nobody").expect("cannot read the user database");
        user.expect("PostgreSQL does not run as root, and there is no user `nobody`")
    })
}

/// Makes `command` run under the servers' account.
pub(crate) fn run_as_server(command: &mut Command) {
    if let Some(user) = stand_in() {
        // Our working directory may be closed to that account.
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw()).current_dir("/");
    }
}

/// Hands a file or directory that we made over to the servers' account.
pub(crate) fn give_to_server(path: &Path) {
    if let Some(user) = stand_in() {
        std::os::unix::fs::chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
            .unwrap_or_else(|error| panic!("cannot chown {}: {error}", path.display()));
    }
}
