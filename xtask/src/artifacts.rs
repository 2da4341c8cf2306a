//! The files in target/dist: their names, and what each must hold.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{arch::Arch, archive::Tar, notices, shell};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn folder() -> PathBuf {
    shell::target_dir().join("dist")
}

pub fn stem(arch: Arch) -> String {
    format!("shunt-{VERSION}-linux-{}", arch.go_name())
}

pub fn save(name: &str, content: &[u8]) -> Result<PathBuf> {
    let path = folder().join(name);
    fs::create_dir_all(folder())?;
    fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("{}: {:.1} MiB", path.display(), content.len() as f64 / f64::from(1 << 20));
    Ok(path)
}

pub fn add_licences(tar: &mut Tar, folder: &str) -> Result<()> {
    for name in ["LICENSE-APACHE", "LICENSE-MIT"] {
        tar.file(&format!("{folder}/{name}"), &fs::read(shell::workspace().join(name))?)?;
    }
    tar.file(&format!("{folder}/THIRD-PARTY"), notices::gather()?.as_bytes())
}
