//! Keeps the parts of a guest from one run to the next.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::debian;
use crate::{
    archive,
    setup::{self, Need},
    shell,
};

/// What makes the disks.
pub const TOOLS: Need = Need::Programs(&[
    ("cpio", "cpio"),
    ("depmod", "kmod"),
    ("mke2fs", "e2fsprogs"),
    ("xz", "xz-utils"),
    (debian::KEYRING, "debian-archive-keyring"),
]);

/// A folder in the cache, made once for each `recipe`. `make` is given a scratch folder, and the folder to fill.
pub fn cached(name: &str, recipe: &str, make: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<PathBuf> {
    let guests = shell::cache_dir().join("guests");
    let kept = guests.join(format!("{name}-{}", &archive::sha256(recipe.as_bytes())[..8]));
    if kept.exists() {
        return Ok(kept);
    }
    setup::ensure(&[TOOLS])?;
    shell::step(format!("Making {} from Debian's packages", kept.display()));
    fs::create_dir_all(&guests)?;
    let scratch = tempfile::tempdir_in(&guests)?;
    let made = scratch.path().join("made");
    fs::create_dir(&made)?;
    make(scratch.path(), &made)?;
    match fs::rename(made, &kept) {
        // Another run may have finished first.
        Err(error) if !kept.exists() => Err(error.into()),
        _ => Ok(kept),
    }
}
