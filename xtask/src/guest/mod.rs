//! Debian guests under QEMU's software emulation.
//!
//! A guest has three disks: Debian's programs, the kernel's modules, and the caller's payload, whose `init` becomes
//! the first process. The first two are cached, and what a guest writes is thrown away with it.

mod debian;
mod disk;
mod kernel;
mod qemu;
mod root;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

pub use self::{kernel::Kernel, qemu::Guest, root::unpack_root};
use crate::{
    archive,
    setup::{self, Need},
    shell,
};

/// What makes the disks.
const TOOLS: Need = Need::Programs(&[
    ("cpio", "cpio"),
    ("depmod", "kmod"),
    ("mke2fs", "e2fsprogs"),
    ("xz", "xz-utils"),
    (debian::KEYRING, "debian-archive-keyring"),
]);

/// The files that a guest finds in `/payload`.
pub struct Payload(tempfile::TempDir);

impl Payload {
    pub fn new(init: &str) -> Result<Self> {
        let payload = Self(tempfile::tempdir()?);
        payload.script("init", init)?;
        Ok(payload)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.0.path().join(name), content)?)
    }

    pub fn script(&self, name: &str, text: &str) -> Result<()> {
        write_script(&self.0.path().join(name), text)
    }

    pub fn copy(&self, name: &str, file: &Path) -> Result<()> {
        fs::copy(file, self.0.path().join(name)).map(drop).with_context(|| format!("cannot copy {}", file.display()))
    }
}

fn write_script(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}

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

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    entries.map(|entry| Ok(entry?.path())).collect()
}
