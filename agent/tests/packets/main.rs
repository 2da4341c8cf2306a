//! The TC programs, a packet at a time, through `BPF_PROG_TEST_RUN`. These tests need root.

mod bystanders;
mod collisions;
mod dsr_unwrap;
mod dsr_wrap;
mod flows;
mod fragments;
mod harness;
mod icmp;
mod malformed;
mod refusals;
mod tcp;
mod translation;

use std::{
    sync::{LazyLock, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use harness::*;
use shunt::datapath::{
    SizeOverrides, Sizes,
    bpf::{Program, sys},
    maps,
};
use shunt_common::{flow::Flow, time};
use shunt_services::{Family, Protocol};

const MAX_FLOWS: u32 = 1024;

/// The verifier takes longer than most tests, so they take turns on one node.
static SHARED: LazyLock<Mutex<Node>> = LazyLock::new(|| {
    let sizes = Sizes::for_memory(0, &SizeOverrides::default());
    // Each CPU takes 128 of an LRU's entries at a time.
    let new_flows = 2048.max(256 * aya::util::nr_cpus().unwrap() as u32);
    Mutex::new(Node::load(Sizes { tcp_flows: MAX_FLOWS, udp_flows: MAX_FLOWS, new_flows, affinity: 256, ..sizes }))
});

fn in_family(family: Family, test: impl FnOnce(&mut Node)) {
    let mut node = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    println!("{family:?}");
    node.reset(family);
    test(&mut node);
}

fn each_family(mut test: impl FnMut(&mut Node)) {
    FAMILIES.into_iter().for_each(|family| in_family(family, &mut test));
}

fn each_protocol(mut test: impl FnMut(&mut Node, Protocol)) {
    for protocol in PROTOCOLS {
        println!("{protocol:?}");
        each_family(|node| test(node, protocol));
    }
}

fn each_way(mut test: impl FnMut(&mut Node, Way, Protocol)) {
    for way in WAYS {
        println!("{}", way.name);
        each_protocol(|node, protocol| test(node, way, protocol));
    }
}

impl Node {
    fn established_entries(&self) -> usize {
        self.maps.flows.tcp.count().unwrap() + self.maps.flows.udp.count().unwrap()
    }

    /// Makes every flow `seconds` older, and has the established ones' timers fire.
    fn idle_for(&mut self, seconds: u32) {
        let age = |flow: &mut Flow| {
            for time in [&mut flow.half.seen_at, &mut flow.half.advanced_at] {
                *time = time.wrapping_sub(time::seconds(seconds));
            }
        };
        let flows = &self.maps.flows;
        for (key, mut flow) in flows.new.entries().unwrap() {
            age(&mut flow);
            flows.new.put(&key, &flow).unwrap();
        }
        for table in [&flows.tcp, &flows.udp] {
            let entries = table.entries().unwrap();
            for (key, mut entry) in entries.iter().copied() {
                age(&mut entry.flow);
                table.put(&key, &entry).unwrap();
            }
            // A timer either removes its flow or renews the flow's hint, which shows that it has fired.
            self.set_hints(|_| ());
            for (key, _) in entries.iter().filter(|(_, entry)| !entry.flow.is_reply()) {
                let frame = [&[0; 14], bytemuck::bytes_of(key)].concat();
                sys::test_run(self.programs.get(Program::ArmTimer).unwrap(), &frame, &[], 0).unwrap();
                let deadline = Instant::now() + Duration::from_secs(10);
                while table.get(key).unwrap().is_some() && self.hint(key) == 0 {
                    assert!(Instant::now() < deadline, "the timer of {key:?} did not fire");
                    thread::sleep(Duration::from_millis(1));
                }
            }
        }
        self.set_hints(|hints| hints.fill(maps::now()));
    }
}
