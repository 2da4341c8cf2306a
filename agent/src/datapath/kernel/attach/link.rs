//! A BPF link, kept alive by its pin.

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use anyhow::Result;
use aya::programs::links::FdLink;

use crate::datapath::kernel::bpf::{Program, Programs, sys, sys::LinkInfo};

/// What it took to get a program attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    AlreadyThere,
    Swapped,
    Attached,
    /// Someone else's program had come before it.
    MovedAhead,
}

/// The link that is pinned at `pin`, if it is attached.
pub fn info(pin: &Path, is_device: bool) -> Option<LinkInfo> {
    open(pin, is_device).map(|(_, info)| info).filter(|info| info.target != 0)
}

fn open(pin: &Path, is_device: bool) -> Option<(OwnedFd, LinkInfo)> {
    let link = sys::open_link(pin).ok()?;
    let info = sys::link_info(link.as_fd(), is_device).ok()?;
    Some((link, info))
}

/// Makes the link at `pin` run `program` on `target`, calling `create` if there is no live link to that.
pub fn ensure(
    pin: &Path,
    (target, is_device): (u64, bool),
    program: BorrowedFd,
    create: impl FnOnce() -> Result<FdLink>,
) -> Result<Outcome> {
    if let Some((link, info)) = open(pin, is_device).filter(|(_, info)| info.target == target) {
        if info.program_id == sys::program_id(program)? {
            return Ok(Outcome::AlreadyThere);
        }
        sys::update_link(link.as_fd(), program)?;
        return Ok(Outcome::Swapped);
    }
    let link = create()?;
    remove(pin)?;
    link.pin(pin)?;
    Ok(Outcome::Attached)
}

/// Moves a TC program from the link at `pin` to the one that `create` makes.
///
/// A hook cannot hold a program twice, and making a link is slow. So placeholders hold both places, and the program is
/// away only between two quick updates.
pub fn relocate(
    pin: &Path,
    programs: &Programs,
    program: Program,
    create: impl FnOnce(Program) -> Result<FdLink>,
) -> Result<()> {
    let mut next = pin.to_owned().into_os_string();
    next.push("_next");
    let (next, program, placeholder) = (Path::new(&next), programs.get(program)?, programs.get(Program::HoldOld)?);
    remove(next)?;
    create(Program::HoldNew)?.pin(next)?;
    let (old, new) = (sys::open_link(pin)?, sys::open_link(next)?);
    sys::update_link(old.as_fd(), placeholder)?;
    sys::update_link(new.as_fd(), program)?;
    fs::rename(next, pin)?;
    Ok(sys::detach_link(old.as_fd())?)
}

pub fn remove(pin: &Path) -> io::Result<()> {
    match sys::open_link(pin) {
        Ok(link) => sys::detach_link(link.as_fd()).and_then(|()| fs::remove_file(pin)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}
