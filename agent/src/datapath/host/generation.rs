//! Voids the flows' shortcuts whenever anything changes that a next hop depends on.

use std::{
    os::fd::AsFd,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Duration,
};

use anyhow::Result;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::poll::{PollFd, PollFlags, poll};
use shunt_common::node::control;

use crate::{datapath::kernel::bpf::Map, netlink};

const RTNLGRP_NEXTHOP: u32 = 32;
const GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_NETCONF,
    RTNLGRP_NEXTHOP,
];

/// Its thread ends with its last clone.
#[derive(Clone)]
pub struct Generation(Arc<Mutex<Map<u32, u32>>>);

impl Generation {
    pub fn start(maps: &Path) -> Result<Self> {
        let events = netlink::subscribe(NETLINK_ROUTE, &GROUPS)?;
        let this = Self(Arc::new(Mutex::new(Map::open(&maps.join("control"))?)));
        let weak = Arc::downgrade(&this.0);
        let follow = move || {
            while let Some(generation) = weak.upgrade() {
                Self(generation).advance();
                // Lets a burst of events gather.
                thread::sleep(Duration::from_millis(1));
                let _ = poll(&mut [PollFd::new(events.as_fd(), PollFlags::POLLIN)], None::<u8>);
                netlink::discard_events(&events);
            }
        };
        thread::Builder::new().name("next-hops".into()).spawn(follow)?;
        Ok(this)
    }

    /// Follows the change.
    pub fn advance(&self) {
        let words = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let next = words.get(&control::GENERATION).map(|last| last.unwrap_or(0).wrapping_add(1));
        if let Err(error) = next.and_then(|next| words.put(&control::GENERATION, &next)) {
            tracing::error!("cannot tell the programs of a change of route: {error}");
        }
    }
}
