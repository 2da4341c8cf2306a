//! The socket hooks.

use std::{fs::File, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result};

use super::link::{self, Outcome};
use crate::datapath::kernel::bpf::{Program, Programs};

/// Returns how many hooks were missing.
pub fn attach(links: &Path, root: &Path, programs: &Programs) -> Result<usize> {
    let cgroup = File::open(root).with_context(|| format!("cannot open the cgroup {}", root.display()))?;
    let id = cgroup.metadata()?.ino();
    let mut missing = 0;
    for program in Program::SOCKET_HOOKS {
        let (fd, create) = (programs.get(program)?, || programs.link_to_cgroup(program, &cgroup));
        let outcome = link::ensure(&links.join(program.name()), (id, false), fd, create);
        let outcome = outcome.with_context(|| format!("cannot attach {} to {}", program.name(), root.display()))?;
        missing += usize::from(outcome == Outcome::Attached);
    }
    Ok(missing)
}

/// How many of the hooks are attached.
pub fn attached(links: &Path) -> usize {
    program_ids(links).count()
}

/// The programs that are attached now, which may be an earlier agent's.
pub fn program_ids(links: &Path) -> impl Iterator<Item = u32> {
    let hooks = Program::SOCKET_HOOKS.into_iter();
    hooks.filter_map(|program| link::info(&links.join(program.name()), false)).map(|link| link.program_id)
}

pub fn detach(links: &Path) -> Result<()> {
    Program::SOCKET_HOOKS.iter().rev().try_for_each(|program| Ok(link::remove(&links.join(program.name()))?))
}
