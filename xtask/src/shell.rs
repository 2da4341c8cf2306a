//! Where things are, and how other programs are run.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// The top of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Downloads that outlive the checkout.
pub fn cache_dir() -> PathBuf {
    let user_cache = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    user_cache.or_else(|| Some(env::home_dir()?.join(".cache"))).unwrap_or_else(target_dir).join("shunt")
}

/// Where `setup` puts programs.
pub fn tools_dir() -> PathBuf {
    cache_dir().join("bin")
}

/// Puts a program that was fetched into [`tools_dir`].
pub fn link_tool(name: &str, program: &Path) -> Result<()> {
    let link = tools_dir().join(name);
    fs::create_dir_all(tools_dir())?;
    if link.is_symlink() {
        fs::remove_file(&link)?;
    }
    symlink(program, &link).with_context(|| format!("cannot make {}", link.display()))
}

/// PATH for child processes: what `setup` fetched, the user's own, and the sbin folders that Debian leaves out.
pub fn search_path() -> OsString {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let folders = [tools_dir()].into_iter().chain(env::split_paths(&inherited));
    env::join_paths(folders.chain(["/usr/sbin".into(), "/sbin".into()])).unwrap_or(inherited)
}

pub fn which(program: &str) -> Option<PathBuf> {
    let runnable = |path: &PathBuf| path.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0);
    env::split_paths(&search_path()).map(|folder| folder.join(program)).find(runnable)
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// A command that runs in the workspace and finds the tools.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(workspace()).env("PATH", search_path());
    // `cargo run` describes xtask's own package in these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

/// Like [`command`], through sudo unless this is root already.
pub fn root_command(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return command(program);
    }
    let mut path = OsString::from("PATH=");
    path.push(search_path());
    let mut sudo = command("sudo");
    sudo.args(["--preserve-env", "env"]).arg(path).arg(program);
    sudo
}

pub fn cargo() -> Command {
    command(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    entries.map(|entry| Ok(entry?.path())).collect()
}

/// Removes a folder and all in it, if it is there.
pub fn remove_dir(path: &Path) -> Result<()> {
    if path.exists() {
        fs::remove_dir_all(path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

/// Tells the user what happens next.
pub fn step(what: impl std::fmt::Display) {
    eprintln!("==> {what}");
}

pub trait Run {
    /// Runs to the end, and fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;
    /// The same, returning what the program printed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start {}", self.get_program().display()))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot start {}", self.get_program().display()))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{}` failed ({}): {}", describe(self), output.status, complaint.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}
