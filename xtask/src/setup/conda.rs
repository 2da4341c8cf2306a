//! conda-forge's packages, for machines that have micromamba.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};

use crate::shell::{self, Run};

/// Installs `package`, given as `name=version`, in a folder of its own, and returns that.
pub fn install(package: &str, flags: &[&str]) -> Result<PathBuf> {
    ensure!(shell::which("micromamba").is_some(), "micromamba is not installed");
    let prefix = shell::cache_dir().join("conda").join(package.replace('=', "-"));
    let complete = prefix.join(".complete");
    if !complete.exists() {
        shell::step(format!("Installing {package} from conda-forge into {}", prefix.display()));
        shell::remove_dir(&prefix)?;
        let mut create = shell::command("micromamba");
        create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
        create.arg(&prefix).args(flags).arg(package).run()?;
        fs::write(complete, "")?;
    }
    Ok(prefix)
}
