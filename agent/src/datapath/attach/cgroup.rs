//! The socket hooks.

use std::{
    fs::File,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
};

use anyhow::{Context, Result};

use super::link::{self, Outcome};
use crate::datapath::bpf::{Program, Programs, sys};

/// Returns how many hooks were missing.
pub fn attach(links: &Path, root: &Path, programs: &Programs) -> Result<usize> {
    let cgroup = File::open(root).with_context(|| format!("cannot open the cgroup {}", root.display()))?;
    let id = cgroup.metadata()?.ino();
    let mut missing = 0;
    for program in Program::SOCKET_HOOKS {
        let (fd, hook) = (programs.get(program)?, program.cgroup_hook().context("not a socket hook")?);
        let create = || sys::create_link(fd, cgroup.as_raw_fd().cast_unsigned(), hook, 0);
        let outcome = link::ensure(&links.join(program.name()), (id, false), fd, create);
        let outcome = outcome.with_context(|| format!("cannot attach {} to {}", program.name(), root.display()))?;
        missing += usize::from(outcome == Outcome::Attached);
    }
    Ok(missing)
}

/// How many of the hooks are attached.
pub fn attached(links: &Path) -> usize {
    Program::SOCKET_HOOKS.iter().filter_map(|program| link::target(&links.join(program.name()), false)).count()
}

pub fn detach(links: &Path) -> Result<()> {
    Program::SOCKET_HOOKS.iter().rev().try_for_each(|program| Ok(link::remove(&links.join(program.name()))?))
}
