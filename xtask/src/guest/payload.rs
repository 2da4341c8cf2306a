//! The files that a guest finds in `/payload`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result};

use crate::shell::{self, Run};

pub struct Payload(pub(super) tempfile::TempDir);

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
        let copy = self.0.path().join(name);
        copy.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::copy(file, copy).map(drop).with_context(|| format!("cannot copy {}", file.display()))
    }

    pub fn copy_folder(&self, name: &str, folder: &Path) -> Result<()> {
        shell::command("cp").arg("-r").arg(folder).arg(self.0.path().join(name)).run()
    }
}

pub fn write_script(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}
