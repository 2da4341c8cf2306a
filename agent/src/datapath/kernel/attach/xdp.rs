//! The XDP program, on the uplinks whose drivers can run it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use netlink_packet_route::link::InfoKind;

use super::link;
use crate::{
    datapath::kernel::{
        bpf::{Program, Programs},
        state::names_in,
    },
    node::{links::Link, xdp},
};

pub struct Xdp {
    links: PathBuf,
    /// Why each of these uplinks has no program. Trying may reset a device, so that waits for [`Self::retry`].
    pub refusals: BTreeMap<u32, String>,
    /// The devices that have it, and can pass frames to one another.
    pub redirecting: BTreeSet<u32>,
}

fn pin(links: &Path, ifindex: u32) -> PathBuf {
    links.join(format!("xdp_{ifindex}"))
}

pub fn is_attached(links: &Path, ifindex: u32) -> bool {
    link::info(&pin(links, ifindex), true).is_some()
}

impl Xdp {
    pub fn new(links: PathBuf) -> Self {
        Self { links, refusals: BTreeMap::new(), redirecting: BTreeSet::new() }
    }

    pub fn retry(&mut self) {
        self.refusals.clear();
    }

    /// Puts the program on these devices, and takes it off all others.
    pub fn attach(&mut self, uplinks: &BTreeMap<u32, &Link>, programs: &Programs) -> Result<()> {
        self.refusals.retain(|ifindex, _| uplinks.contains_key(ifindex));
        self.redirecting.clear();
        for (&ifindex, device) in uplinks {
            if self.refusals.contains_key(&ifindex) {
                continue;
            }
            match self.attach_to(ifindex, device, programs) {
                Ok(()) => self.redirecting.extend(xdp::can_redirect(ifindex).then_some(ifindex)),
                Err(reason) => drop(self.refusals.insert(ifindex, reason)),
            }
        }
        for ifindex in names_in(&self.links)?.iter().filter_map(|name| name.strip_prefix("xdp_")?.parse().ok()) {
            if !uplinks.contains_key(&ifindex) || self.refusals.contains_key(&ifindex) {
                link::remove(&pin(&self.links, ifindex))?;
            }
        }
        Ok(())
    }

    fn attach_to(&self, ifindex: u32, device: &Link, programs: &Programs) -> Result<(), String> {
        match &device.kind {
            Some(InfoKind::Veth) if !xdp::can_redirect(ifindex) => {
                return Err("a veth can send from XDP only if its peer has GRO on, which Linux shows since 6.3".into());
            }
            None | Some(InfoKind::Veth) => {}
            Some(kind) => return Err(format!("it is a {kind} device, not a NIC")),
        }
        let attached = programs.get(Program::Xdp).and_then(|program| {
            link::ensure(&pin(&self.links, ifindex), (ifindex.into(), true), program, || {
                programs.link_to_driver(ifindex)
            })
        });
        attached.map(drop).map_err(|error| {
            match error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error()) {
                Some(libc::EBUSY | libc::EEXIST) => "it already has another XDP program".into(),
                Some(libc::EOPNOTSUPP) => "its driver has no native XDP mode, or none with its present settings".into(),
                _ => format!("{error:#}"),
            }
        })
    }
}
