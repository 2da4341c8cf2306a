//! The packet programs: TCX links where the kernel has them, clsact filters otherwise.
//!
//! Either way the links folder has an entry for each attachment, so that it can be found without the agent.

use std::{collections::BTreeSet, fs, io, os::fd::BorrowedFd, path::PathBuf};

use anyhow::Result;
use aya_obj::generated::{BPF_F_BEFORE, bpf_attach_type};
use shunt_common::flow::Side;

use super::{
    clsact::Clsact,
    link::{self, Outcome},
};
use crate::{
    datapath::{
        State,
        bpf::{Program, Programs, sys},
        state::names_in,
    },
    node::tc::Hook,
};

pub struct Tc {
    links: PathBuf,
    clsact: Clsact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Tcx,
    Clsact,
}

impl Tc {
    pub fn new(state: &State) -> Result<Self> {
        Ok(Self { links: state.links_dir(), clsact: Clsact::new(state)? })
    }

    /// A TCX link's pin, or an empty folder that stands for a filter.
    fn entry(&self, ifindex: u32, side: Side) -> PathBuf {
        self.links.join(format!("tc_{ifindex}_{}", side.label()))
    }

    /// The devices that have, or once had, a program.
    pub fn devices(&self) -> Result<BTreeSet<u32>> {
        let index = |name: &String| name.strip_prefix("tc_")?.split('_').next()?.parse().ok();
        Ok(names_in(&self.links)?.iter().filter_map(index).collect())
    }

    /// How the program on this hook is attached, if it is.
    pub fn mechanism(&self, ifindex: u32, side: Side) -> Option<Mechanism> {
        let entry = self.entry(ifindex, side);
        if entry.is_dir() {
            return self.clsact.is_attached(ifindex, side).then_some(Mechanism::Clsact);
        }
        (link::target(&entry, true) == Some(ifindex.into())).then_some(Mechanism::Tcx)
    }

    /// Goes before other programs, which still run: a verdict of theirs could otherwise hide packets from shunt.
    /// `hook` is what was there a moment ago.
    pub fn attach(
        &self,
        ifindex: u32,
        side: Side,
        hook: &Hook,
        programs: &Programs,
        program: Program,
    ) -> Result<Outcome> {
        let (entry, fd) = (self.entry(ifindex, side), programs.get(program)?);
        if !entry.is_dir() {
            let kind =
                if side == Side::INGRESS { bpf_attach_type::BPF_TCX_INGRESS } else { bpf_attach_type::BPF_TCX_EGRESS };
            let create = |program: BorrowedFd| sys::create_link(program, ifindex, kind, BPF_F_BEFORE);
            match link::ensure(&entry, (ifindex.into(), true), fd, || create(fd)) {
                // The kernel has no TCX.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput && !entry.exists() => fs::create_dir(&entry)?,
                Ok(Outcome::AlreadyThere | Outcome::Swapped) if hook.has_foreign_tcx_ahead() => {
                    link::relocate(&entry, fd, create)?;
                    return Ok(Outcome::MovedAhead);
                }
                result => return Ok(result?),
            }
        }
        self.clsact.attach(ifindex, side, programs, program)
    }

    /// Ingress goes first, so that nothing is translated that cannot be translated back.
    pub fn detach(&self, ifindex: u32) -> Result<()> {
        for side in [Side::INGRESS, Side::EGRESS] {
            let entry = self.entry(ifindex, side);
            if entry.is_dir() {
                self.clsact.detach(ifindex, side)?;
                fs::remove_dir(entry)?;
            } else {
                link::remove(&entry)?;
            }
        }
        Ok(())
    }
}
