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
    let link = create()?;
    remove(pin)?;
    sys::pin(link.as_fd(), pin).map(|()| Outcome::Attached)
}

pub fn remove(pin: &Path) -> io::Result<()> {
    match sys::open_pinned(pin) {
        Ok(link) => sys::detach_link(link.as_fd()).and_then(|()| fs::remove_file(pin)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}
