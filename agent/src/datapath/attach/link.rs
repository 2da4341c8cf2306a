//! A BPF link, kept alive by its pin.

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use crate::datapath::bpf::sys::{self, LinkInfo, ProgramInfo};

/// What it took to get a program attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    AlreadyThere,
    Swapped,
    Attached,
    /// Someone else's program had come before it.
    MovedAhead,
}

/// What the link pinned at `pin` is attached to, if anything: a cgroup's id, or a device's index.
pub fn target(pin: &Path, is_device: bool) -> Option<u64> {
    open(pin, is_device).map(|(_, info)| info.target).filter(|&target| target != 0)
}

fn open(pin: &Path, is_device: bool) -> Option<(OwnedFd, LinkInfo)> {
    let link = sys::open_pinned(pin).ok()?;
    let mut info: LinkInfo = sys::info(link.as_fd()).ok()?;
    if is_device {
        info.target &= u64::from(u32::MAX);
    }
    Some((link, info))
}

/// Makes the link at `pin` run `program` on `target`, calling `create` if there is no live link to that.
pub fn ensure(
    pin: &Path,
    (target, is_device): (u64, bool),
    program: BorrowedFd,
    create: impl FnOnce() -> io::Result<OwnedFd>,
) -> io::Result<Outcome> {
    if let Some((link, info)) = open(pin, is_device).filter(|(_, info)| info.target == target) {
        if info.program_id == sys::info::<ProgramInfo>(program)?.id {
            return Ok(Outcome::AlreadyThere);
        }
        return sys::update_link(link.as_fd(), program).map(|()| Outcome::Swapped);
    }
    replace(pin, &create()?).map(|()| Outcome::Attached)
}

/// Moves a TC program from the link at `pin` to the one that `create` makes.
///
/// A hook cannot hold a program twice, and making a link is slow. So placeholders hold both places, and the program is
/// away only between two quick updates.
pub fn relocate(
    pin: &Path,
    program: BorrowedFd,
    create: impl FnOnce(BorrowedFd) -> io::Result<OwnedFd>,
) -> io::Result<()> {
    let (old, for_old, for_new) = (sys::open_pinned(pin)?, sys::load_placeholder()?, sys::load_placeholder()?);
    let new = create(for_new.as_fd())?;
    sys::update_link(old.as_fd(), for_old.as_fd())?;
    sys::update_link(new.as_fd(), program)?;
    replace(pin, &new)
}

fn replace(pin: &Path, link: &OwnedFd) -> io::Result<()> {
    remove(pin)?;
    sys::pin(link.as_fd(), pin)
}

pub fn remove(pin: &Path) -> io::Result<()> {
    match sys::open_pinned(pin) {
        Ok(link) => sys::detach_link(link.as_fd()).and_then(|()| fs::remove_file(pin)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}
