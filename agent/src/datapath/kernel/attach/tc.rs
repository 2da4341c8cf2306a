//! The packet programs: TCX links where the kernel has them, clsact filters otherwise.
//!
//! Either way the links folder has an entry for each attachment, so that it can be found without the agent.

use std::{
    collections::BTreeSet,
    fs,
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
};

use anyhow::Result;
use shunt_common::flow::Side;

use super::{
    clsact::Clsact,
    link::{self, Outcome},
};
use crate::{
    datapath::kernel::{
        bpf::{Program, Programs, sys},
        state::{State, names_in},
    },
    node::{tc, tc::TcHook},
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
        link::info(&entry, true).filter(|link| link.target == u64::from(ifindex)).map(|_| Mechanism::Tcx)
    }

    /// Every hook that has a program, with that program's id. It may be an earlier agent's.
    pub fn attached(&self) -> Result<Vec<(u32, Side, u32)>> {
        let hooks = self.devices()?.into_iter().flat_map(|ifindex| [(ifindex, Side::EGRESS), (ifindex, Side::INGRESS)]);
        let with_program = |(ifindex, side)| {
            let entry = self.entry(ifindex, side);
            let id = if entry.is_dir() {
                self.clsact.program_id(ifindex, side)?
            } else {
                link::info(&entry, true)?.program_id
            };
            Some((ifindex, side, id))
        };
        Ok(hooks.filter_map(with_program).collect())
    }

    /// Replaces the program of a hook that has one, where it is.
    pub fn swap(&self, ifindex: u32, side: Side, program: BorrowedFd) -> Result<()> {
        let entry = self.entry(ifindex, side);
        if entry.is_dir() {
            return self.clsact.swap(ifindex, side, program);
        }
        Ok(sys::update_link(sys::open_link(&entry)?.as_fd(), program)?)
    }

    /// Goes before other programs, which still run: a verdict of theirs could otherwise hide packets from shunt.
    /// `hook` is what was there a moment ago.
    pub fn attach(
        &self,
        (ifindex, device): (u32, &str),
        side: Side,
        hook: &TcHook,
        programs: &Programs,
        program: Program,
    ) -> Result<Outcome> {
        let entry = self.entry(ifindex, side);
        if !entry.exists() && !tc::has_tcx() {
            fs::create_dir(&entry)?;
        }
        if !entry.is_dir() {
            let create = |program| programs.link_to_device(program, device, side);
            let outcome = link::ensure(&entry, (ifindex.into(), true), programs.get(program)?, || create(program))?;
            if outcome == Outcome::Attached || !hook.has_foreign_tcx_ahead() {
                return Ok(outcome);
            }
            return link::relocate(&entry, programs, program, create).map(|()| Outcome::MovedAhead);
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
