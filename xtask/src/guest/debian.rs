//! Debian 12's packages: downloaded and unpacked, never installed.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    arch::Arch,
    shell::{self, Run},
};

pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// apt with lists of its own, so the machine need not be Debian 12, nor of the guest's architecture.
pub struct Apt {
    folder: PathBuf,
    arch: Arch,
}

impl Apt {
    pub fn new(scratch: &Path, arch: Arch) -> Result<Self> {
        let apt = Self { folder: scratch.join("apt"), arch };
        for folder in ["lists/partial", "archives/partial", "none"] {
            fs::create_dir_all(apt.folder.join(folder))?;
        }
        let sources = ["debian bookworm", "debian-security bookworm-security"]
            .map(|suite| format!("deb [signed-by={KEYRING}] http://deb.debian.org/{suite} main\n"));
        fs::write(apt.folder.join("sources.list"), sources.concat())?;
        fs::write(apt.folder.join("status"), "")?;
        apt.command("apt-get").args(["update", "--error-on=any"]).read()?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let places = [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("Etc::PreferencesParts", "none"),
            ("State", ""),
            ("State::status", "status"),
            ("Cache", ""),
        ];
        let mut apt = shell::command(program);
        apt.args(places.map(|(key, path)| format!("-oDir::{key}={}", self.folder.join(path).display())));
        apt.args(["Architecture", "Architectures"].map(|key| format!("-oAPT::{key}={}", self.arch.go_name())));
        apt.args(["-oAcquire::Languages=none", "-oAcquire::Retries=3"]).current_dir(self.folder.join("archives"));
        apt
    }

    /// Unpacks the packages, and all that they depend on.
    pub fn unpack_with_dependencies(self, packages: &[&str], to: &Path) -> Result<()> {
        let mut download = self.command("apt-get");
        download.args(["install", "--download-only", "--yes", "--no-install-recommends"]).args(packages).read()?;
        self.unpack_downloads(to)
    }

    /// Unpacks only the package that `metapackage` stands for.
    pub fn unpack_target_of(self, metapackage: &str, to: &Path) -> Result<()> {
        let relations = self.command("apt-cache").args(["depends", metapackage]).read()?;
        let target = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        let target = target.with_context(|| format!("Debian's {metapackage} depends on nothing"))?;
        self.unpack_only(target, to)
    }

    pub fn unpack_only(self, package: &str, to: &Path) -> Result<()> {
        self.command("apt-get").args(["download", package]).read()?;
        self.unpack_downloads(to)
    }

    fn unpack_downloads(self, to: &Path) -> Result<()> {
        fs::create_dir_all(to)?;
        let downloads = shell::entries(&self.folder.join("archives"))?;
        downloads.iter().filter(|path| path.extension() == Some("deb".as_ref())).try_for_each(|deb| unpack(deb, to))
    }
}

fn unpack(package: &Path, to: &Path) -> Result<()> {
    let mut files = shell::command("dpkg-deb").arg("--fsys-tarfile").arg(package).stdout(Stdio::piped()).spawn()?;
    let mut tar = shell::command("tar");
    // dpkg-deb alone would replace the links of a merged /usr with folders.
    tar.args(["--extract", "--keep-directory-symlink", "--directory"]).arg(to);
    tar.args(["doc", "locale", "man"].map(|folder| format!("--exclude=./usr/share/{folder}")));
    tar.stdin(files.stdout.take().context("dpkg-deb's output")?).run()?;
    ensure!(files.wait()?.success(), "cannot read {}", package.display());
    Ok(())
}
