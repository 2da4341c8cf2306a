//! Filters on a clsact qdisc, for kernels before 6.6. They are known by name, and others' are left alone.

use std::{
    fs, io,
    os::fd::{AsRawFd, BorrowedFd},
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::{
    RouteNetlinkMessage as Route,
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use shunt_common::flow::Side;

use super::link::Outcome;
use crate::datapath::{
    State,
    bpf::sys::{self, ProgramInfo},
    netlink::Netlink,
    plan::stable_hash,
};

const ALL_PROTOCOLS: u32 = (libc::ETH_P_ALL as u16).to_be() as u32;

pub struct Clsact {
    netlink: Netlink,
    name: String,
    handle: TcHandle,
    /// Holds a mark for each qdisc that shunt made, whichever agent removes the last filter.
    marks: PathBuf,
}

/// A filter on a clsact hook, shunt's or not.
pub struct Filter {
    pub priority: u16,
    pub kind: String,
    /// A BPF filter's name and program.
    pub program: Option<(String, u32)>,
    message: TcMessage,
}

impl Clsact {
    pub fn new(state: &State) -> Result<Self> {
        Ok(Self {
            netlink: Netlink::open(NETLINK_ROUTE)?,
            name: format!("shunt:{}", state.scope),
            handle: TcHandle { major: 0x5348, minor: stable_hash(&[&state.scope]) as u16 },
            marks: state.pins.with_file_name("qdiscs"),
        })
    }

    pub fn filters(&self, ifindex: u32, side: Side) -> io::Result<Vec<Filter>> {
        let messages = self.netlink.list(Route::GetTrafficFilter(on_hook(ifindex, side)))?;
        let filter =
            |message| if let Route::NewTrafficFilter(message) = message { Some(describe(message)) } else { None };
        Ok(messages.into_iter().filter_map(filter).collect())
    }

    fn ours<'a>(&self, filters: &'a [Filter]) -> Option<&'a Filter> {
        filters.iter().find(|filter| filter.program.as_ref().is_some_and(|(name, _)| *name == self.name))
    }

    pub fn is_attached(&self, ifindex: u32, side: Side) -> bool {
        self.filters(ifindex, side).is_ok_and(|filters| self.ours(&filters).is_some())
    }

    pub fn attach(&self, ifindex: u32, side: Side, program: BorrowedFd) -> Result<Outcome> {
        let (filters, id) = (self.filters(ifindex, side)?, sys::info::<ProgramInfo>(program)?.id);
        let (priority, outcome) = match self.ours(&filters) {
            Some(Filter { program: Some((_, running)), .. }) if *running == id => return Ok(Outcome::AlreadyThere),
            Some(filter) => (filter.priority, Outcome::Swapped),
            None => {
                self.ensure_qdisc(ifindex)?;
                // Filters share a priority only with others of their kind and protocol.
                let clashes =
                    |filter: &Filter| filter.kind != "bpf" || filter.message.header.info & 0xffff != ALL_PROTOCOLS;
                let is_free =
                    |priority: &u16| !filters.iter().any(|filter| filter.priority == *priority && clashes(filter));
                ((1..u16::MAX).find(is_free).context("no free filter priority")?, Outcome::Attached)
            }
        };
        let mut message = on_hook(ifindex, side);
        (message.header.handle, message.header.info) = (self.handle, u32::from(priority) << 16 | ALL_PROTOCOLS);
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
            TcFilterBpfOption::ProgName(self.name.clone()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        message.attributes =
            vec![TcAttribute::Kind("bpf".into()), TcAttribute::Options(options.map(TcOption::Bpf).into())];
        self.netlink.change(Route::NewTrafficFilter(message), NLM_F_CREATE | NLM_F_REPLACE)?;
        Ok(outcome)
    }

    fn ensure_qdisc(&self, ifindex: u32) -> Result<()> {
        match self.netlink.change(Route::NewQueueDiscipline(qdisc(ifindex)), NLM_F_CREATE | NLM_F_EXCL) {
            Ok(()) => Ok(fs::create_dir_all(self.marks.join(ifindex.to_string()))?),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                // An `ingress` qdisc would take an egress filter, and run it at ingress.
                let is_in_the_way = |message: &Route| {
                    matches!(message, Route::NewQueueDiscipline(found) if found.header.index == ifindex.cast_signed()
                        && found.attributes.contains(&TcAttribute::Kind("ingress".into())))
                };
                if self.netlink.list(Route::GetQueueDiscipline(TcMessage::default()))?.iter().any(is_in_the_way) {
                    bail!("it has an `ingress` qdisc, which has no egress hook; Linux 6.6 and later need no qdisc");
                }
                Ok(())
            }
            Err(error) => Err(error).context("cannot add a clsact qdisc"),
        }
    }

    pub fn detach(&self, ifindex: u32, side: Side) -> Result<()> {
        if let Some(filter) = self.ours(&self.filters(ifindex, side)?) {
            let mut message = TcMessage::default();
            message.header = filter.message.header.clone();
            self.netlink.change(Route::DelTrafficFilter(message), 0)?;
        }
        let mark = self.marks.join(ifindex.to_string());
        if mark.exists()
            && self.filters(ifindex, Side::INGRESS)?.is_empty()
            && self.filters(ifindex, Side::EGRESS)?.is_empty()
        {
            // It may have gone with its device.
            let _ = self.netlink.change(Route::DelQueueDiscipline(qdisc(ifindex)), 0);
            fs::remove_dir(mark)?;
        }
        Ok(())
    }
}

fn on_hook(ifindex: u32, side: Side) -> TcMessage {
    let mut message = TcMessage::with_index(ifindex.cast_signed());
    let minor = if side == Side::INGRESS { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
    message.header.parent = TcHandle { minor, ..TcHandle::CLSACT };
    message
}

fn qdisc(ifindex: u32) -> TcMessage {
    let mut message = TcMessage::with_index(ifindex.cast_signed());
    (message.header.parent, message.header.handle) = (TcHandle::CLSACT, TcHandle { minor: 0, ..TcHandle::CLSACT });
    message.attributes.push(TcAttribute::Kind("clsact".into()));
    message
}

fn describe(message: TcMessage) -> Filter {
    let (mut kind, mut name, mut id) = (String::new(), None, None);
    for attribute in &message.attributes {
        match attribute {
            TcAttribute::Kind(found) => kind.clone_from(found),
            TcAttribute::Options(options) => options.iter().for_each(|option| match option {
                TcOption::Bpf(TcFilterBpfOption::ProgName(found)) => name = Some(found.clone()),
                TcOption::Bpf(TcFilterBpfOption::ProgId(found)) => id = Some(*found),
                _ => {}
            }),
            _ => {}
        }
    }
    Filter { priority: (message.header.info >> 16) as u16, kind, program: name.zip(id), message }
}
