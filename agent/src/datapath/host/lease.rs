//! Lets the connect hook translate TCP sockets, for as long as no firewall rule could tell.
//!
//! Such a connection never has the Service's address on the wire, so a rule that names that address would miss it. The
//! permission is a time in the `control` map, which the agent keeps moving on. Once it has passed, netfilter translates
//! new connections. So a rule that is added while the agent is down holds too.

use std::{io, path::Path, time::Duration};

use anyhow::Result;
use shunt_common::{
    node::control,
    time::{Ticks, seconds},
};

use crate::{
    datapath::kernel::{bpf::Map, maps},
    node::firewall::{Summary, legacy},
};

pub const RENEWAL: Duration = Duration::from_secs(2);
const TERM: Ticks = seconds(10);

pub struct SocketLease(Map<u32, u32>);

impl SocketLease {
    pub fn open(maps: &Path) -> Result<Self> {
        Map::open(&maps.join("control")).map(Self)
    }

    pub fn renew_or_end(&self, firewall: &Summary) -> io::Result<()> {
        // iptables-legacy does not tell of a change, so no rule of its is trusted to stay as it is.
        let is_safe = firewall.error.is_none() && firewall.sees_nat.is_none() && !legacy::may_have_rules();
        self.0.put(&control::SOCKET_WAY_UNTIL, &if is_safe { maps::now().wrapping_add(TERM) } else { 0 })
    }
}
