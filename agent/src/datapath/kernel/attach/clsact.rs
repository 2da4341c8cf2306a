//! Filters on a clsact qdisc, for kernels before 6.6. They are known by name, and others' are left alone.

use std::{
    fs, io,
    os::fd::{AsRawFd, BorrowedFd},
    path::PathBuf,
};

use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_sys::protocols::NETLINK_ROUTE;
use shunt_common::flow::Side;

use super::{
    ingress_qdisc::{self, TCA_BPF_FD},
    link::Outcome,
    slots::{self, Slot},
};
use crate::{
    datapath::{
        hash::stable_hash,
        kernel::{
            bpf::{Program, Programs, Role, sys},
            state::State,
        },
    },
    netlink::{Netlink, encode_attributes},
    node::{
        tc,
        tc::{
            Filter, Header, IP_PROTOCOLS, Qdisc, TCA_ACT_BPF_NAME, TCA_ACT_KIND, TCA_ACT_OPTIONS, TCA_BPF_NAME,
            TCA_U32_ACT, TCA_U32_SEL, TcHook,
        },
    },
};

// From `linux/pkt_cls.h` and `linux/tc_act/tc_bpf.h`.
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const TCA_ACT_BPF_PARMS: u16 = 2;
const TCA_ACT_BPF_FD: u16 = 5;
/// A `struct tc_u32_sel` with no keys, which matches all, and `TC_U32_TERMINAL`, which runs the action.
const MATCH_ALL: [u32; 4] = [1, 0, 0, 0];
/// A `struct tc_act_bpf` whose default is `TC_ACT_UNSPEC`: on to the next filter.
const GO_ON: [i32; 5] = [0, 0, -1, 0, 0];

pub struct Clsact {
    netlink: Netlink,
    name: String,
    handle: u32,
    /// Holds a mark for each qdisc that shunt made, whichever agent removes the last filter.
    marks: PathBuf,
}

impl Clsact {
    pub fn new(state: &State) -> Result<Self> {
        Ok(Self {
            netlink: Netlink::open(NETLINK_ROUTE)?,
            name: format!("shunt:{}", state.scope),
            handle: 0x5348_0000 | u32::from(stable_hash(&[&state.scope]) as u16),
            marks: state.pins.with_file_name("qdiscs"),
        })
    }

    /// A dump of one hook shows the `u32` filters of both, so an action's name has its side.
    fn name(&self, side: Side, is_u32: bool) -> String {
        if is_u32 { format!("{}:{}", self.name, side.label()) } else { self.name.clone() }
    }

    fn is_ours(&self, side: Side, filter: &Filter) -> bool {
        filter.program.as_ref().is_some_and(|program| program.name == self.name(side, filter.kind == "u32"))
    }

    fn ours(&self, ifindex: u32, side: Side) -> io::Result<Vec<Filter>> {
        let filters = tc::filters(&self.netlink, ifindex, side)?;
        Ok(filters.into_iter().filter(|filter| self.is_ours(side, filter)).collect())
    }

    pub fn is_attached(&self, ifindex: u32, side: Side) -> bool {
        self.ours(ifindex, side).is_ok_and(|ours| see_all_ip(&ours))
    }

    pub fn program_id(&self, ifindex: u32, side: Side) -> Option<u32> {
        self.ours(ifindex, side).ok()?.into_iter().find_map(|filter| Some(filter.program?.id))
    }

    /// Replaces the program of each `bpf` filter.
    pub fn swap(&self, ifindex: u32, side: Side, code: BorrowedFd) -> Result<()> {
        for filter in self.ours(ifindex, side)?.iter().filter(|filter| filter.kind == "bpf") {
            self.write(ifindex, side, (Slot::of(filter), filter.handle), code, NLM_F_REPLACE)?;
        }
        Ok(())
    }

    pub fn attach(&self, ifindex: u32, side: Side, programs: &Programs, program: Program) -> Result<Outcome> {
        let code = |is_u32| programs.get_as(program, if is_u32 { Role::Action } else { Role::Classifier });
        let ours = self.ours(ifindex, side)?;
        if ours.is_empty() {
            self.ensure_qdisc(ifindex)?;
        }
        let hook = TcHook { tcx: Vec::new(), filters: tc::filters(&self.netlink, ifindex, side)? };
        let is_ahead =
            |(place, filter)| !tc::is_foreign(filter) || hook.is_behind(place, |one| self.is_ours(side, one));
        let (slots, can_be_first) = slots::choose(&hook.filters);
        if see_all_ip(&ours) && (!can_be_first || hook.filters.iter().enumerate().all(is_ahead)) {
            let mut outcome = Outcome::AlreadyThere;
            for filter in &ours {
                let (slot, code) = (Slot::of(filter), code(filter.kind == "u32")?);
                if filter.program.as_ref().map(|program| program.id) != Some(sys::program_id(code)?) {
                    self.write(ifindex, side, (slot, filter.handle), code, NLM_F_REPLACE)?;
                    outcome = Outcome::Swapped;
                }
            }
            return Ok(outcome);
        }
        // The new filters come before the old ones go, so that no packet passes untranslated.
        for slot in slots {
            let handle = self.free_handle(&hook.filters, slot).context("no free filter handle")?;
            self.write(ifindex, side, (slot, handle), code(slot.is_u32)?, NLM_F_CREATE | NLM_F_EXCL)?;
        }
        ours.iter().try_for_each(|filter| self.delete(ifindex, side, filter))?;
        Ok(if see_all_ip(&ours) { Outcome::MovedAhead } else { Outcome::Attached })
    }

    /// A new `bpf` filter runs before the others of its priority. `u32` filters run in the order of their numbers.
    fn free_handle(&self, filters: &[Filter], slot: Slot) -> Option<u32> {
        let (mut candidates, mask) = if slot.is_u32 { (1..0xfff, 0xfff) } else { (self.handle..u32::MAX, u32::MAX) };
        candidates
            .find(|&handle| !filters.iter().any(|one| one.priority == slot.priority && one.handle & mask == handle))
    }

    fn write(
        &self,
        ifindex: u32,
        side: Side,
        (slot, handle): (Slot, u32),
        code: BorrowedFd,
        flags: u16,
    ) -> io::Result<()> {
        let (fd, name) = (code.as_raw_fd().to_ne_bytes(), self.name(side, slot.is_u32) + "\0");
        let options = if slot.is_u32 {
            let settings = bytemuck::bytes_of(&GO_ON);
            let action = encode_attributes([
                (TCA_ACT_BPF_PARMS, settings),
                (TCA_ACT_BPF_FD, &fd),
                (TCA_ACT_BPF_NAME, name.as_bytes()),
            ]);
            let action = encode_attributes([(TCA_ACT_KIND, &b"bpf\0"[..]), (TCA_ACT_OPTIONS, &action)]);
            let actions = encode_attributes([(1, &action[..])]);
            encode_attributes([(TCA_U32_SEL, bytemuck::bytes_of(&MATCH_ALL)), (TCA_U32_ACT, &actions)])
        } else {
            let direct = TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes();
            encode_attributes([(TCA_BPF_FD, &fd[..]), (TCA_BPF_NAME, name.as_bytes()), (TCA_BPF_FLAGS, &direct)])
        };
        let kind = if slot.is_u32 { b"u32\0" } else { b"bpf\0" };
        let header = Header::hook(ifindex, side).filter(slot.priority, slot.protocol, handle);
        self.netlink.change(
            header.message(libc::RTM_NEWTFILTER, &[(libc::TCA_KIND, kind), (libc::TCA_OPTIONS, &options)]),
            flags,
        )
    }

    fn delete(&self, ifindex: u32, side: Side, filter: &Filter) -> io::Result<()> {
        let header = Header::hook(ifindex, side).filter(filter.priority, filter.protocol, filter.handle);
        self.netlink.change(header.message(libc::RTM_DELTFILTER, &[]), 0)
    }

    fn ensure_qdisc(&self, ifindex: u32) -> Result<()> {
        match ingress_qdisc::add_clsact(&self.netlink, ifindex) {
            Ok(()) => Ok(fs::create_dir_all(self.marks.join(ifindex.to_string()))?),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let replaced = match tc::qdiscs(&self.netlink)?.get(&ifindex) {
                    Some(Qdisc::Ingress { shares_filters: true }) => Err(anyhow::anyhow!("it shares its filters")),
                    Some(Qdisc::Ingress { .. }) => ingress_qdisc::replace(&self.netlink, ifindex),
                    _ => Ok(()),
                };
                replaced.context("its `ingress` qdisc has no egress hook, and cannot be replaced by `clsact`")
            }
            Err(error) => Err(error).context("cannot add a clsact qdisc"),
        }
    }

    pub fn detach(&self, ifindex: u32, side: Side) -> Result<()> {
        self.ours(ifindex, side)?.iter().try_for_each(|filter| self.delete(ifindex, side, filter))?;
        let mark = self.marks.join(ifindex.to_string());
        let is_empty = |side| tc::dump(&self.netlink, ifindex, side).map(|filters| filters.is_empty());
        if mark.exists() && is_empty(Side::INGRESS)? && is_empty(Side::EGRESS)? {
            // It may have gone with its device.
            let _ = self.netlink.change(Header::qdisc(ifindex).message(libc::RTM_DELQDISC, &[]), 0);
            fs::remove_dir(mark)?;
        }
        Ok(())
    }
}

fn see_all_ip(filters: &[Filter]) -> bool {
    IP_PROTOCOLS.iter().all(|&protocol| filters.iter().any(|filter| filter.sees(protocol)))
}
