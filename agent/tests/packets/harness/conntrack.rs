//! Looks into the node's flow table, limits it, and lets time pass for it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use shunt::datapath::{
    SizeOverrides, Sizes,
    flows::{conntrack, conntrack::Conntrack},
    kernel::{maps, maps::FlowMaps},
};
use shunt_common::{
    conntrack::{Entry, Limits, State, Timeouts, Usage, quota_of},
    flow::Tuple,
    time::{self, Ticks},
    wire::Proto,
};
use shunt_services::Family;

use super::node::Node;

/// A client with an address of its own.
pub fn nth_client(family: Family, index: u32) -> SocketAddr {
    let ip: IpAddr = match family {
        Family::V4 => Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 0).to_bits() + index).into(),
        Family::V6 => Ipv6Addr::from_bits(0x2001_0db8_ffff << 80 | u128::from(index)).into(),
    };
    (ip, 40_000).into()
}

impl Node {
    /// As an agent that starts with these flags, on a node that has kube-proxy's timeouts.
    pub fn size_tables(&mut self, flags: &SizeOverrides) -> Conntrack {
        let open = || FlowMaps::open(self.maps.folder()).unwrap();
        let conntrack = Conntrack::configure(open(), Sizes::for_machine(0, 1, flags), [0; 2], true).unwrap();
        self.maps.flows = open();
        self.maps.flows.timeouts.put(&0, &Timeouts::USUAL).unwrap();
        conntrack
    }

    /// For each protocol.
    pub fn limit_flows(&self, flows: i32, new_flows: i32) {
        let mut settings = self.maps.flows.read_settings().unwrap();
        settings.limits = [Limits { flows, new_flows }; 2];
        self.maps.flows.settings.put(&0, &settings).unwrap();
    }

    pub fn now(&self) -> Ticks {
        maps::now().wrapping_add(self.maps.read_config().unwrap().clock_offset)
    }

    pub fn set_clock(&self, now: Ticks) {
        self.configure(|config| config.clock_offset = now.wrapping_sub(maps::now()));
    }

    /// Keeps the clock where it is for each run, to within a tick, so that no shortcut expires on a slow machine.
    pub fn stop_clock(&self) {
        *self.stopped_at.lock().unwrap() = Some(self.now());
    }

    /// Moves a stopped clock on.
    pub fn advance(&self, ticks: Ticks) {
        let mut stopped_at = self.stopped_at.lock().unwrap();
        *stopped_at = Some(stopped_at.expect("the clock is running").wrapping_add(ticks));
    }

    /// Time passes while the agent is down.
    pub fn skip(&self, seconds: u32) {
        *self.stopped_at.lock().unwrap() = None;
        self.set_clock(self.now().wrapping_add(time::seconds(seconds)));
    }

    /// Time passes, and the agent removes what has expired.
    pub fn idle_for(&self, seconds: u32) {
        self.skip(seconds);
        conntrack::expire(&self.programs).unwrap();
        self.assert_counts_are_right();
    }

    /// Every entry that the programs can find.
    pub fn table(&self) -> Vec<(Tuple, Entry)> {
        let mut entries = Vec::new();
        self.maps.flows.conntrack.scan_both(|key, entry| entries.push((*key, *entry))).unwrap();
        entries
    }

    pub fn entries(&self) -> usize {
        self.table().len()
    }

    /// Those of the flows that cannot be evicted.
    pub fn live_entries(&self) -> usize {
        let entries = self.table().into_iter();
        let live = entries.filter(|(_, entry)| matches!(entry.state(), State::ESTABLISHED | State::ASSUMED));
        live.map(|(_, entry)| if entry.rule.is_one_way() { 1 } else { 2 }).sum()
    }

    pub fn usage(&self, proto: Proto) -> Usage {
        self.maps.flows.read_usage().unwrap()[quota_of(proto) as usize]
    }

    /// The counts by state are those of the entries.
    #[track_caller]
    pub fn assert_counts_are_right(&self) {
        let mut found = [[0; 8]; 2];
        for (key, entry) in self.table() {
            found[quota_of(key.proto) as usize][entry.state as usize] += i32::from(entry.state != 0);
        }
        assert_eq!(self.maps.flows.read_usage().unwrap().map(|usage| usage.flows), found);
    }
}
