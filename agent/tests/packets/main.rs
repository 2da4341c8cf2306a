//! The TC programs, a packet at a time, through `BPF_PROG_TEST_RUN`. These tests need root.

mod bystanders;
mod collisions;
mod direct;
mod dsr_backend;
mod dsr_entry;
mod eviction;
mod flows;
mod fragments;
mod harness;
mod icmp;
mod malformed;
mod rejections;
mod shortcuts;
mod stack;
mod tcp;
mod timeouts;
mod translation;
mod two_cpus;
mod xdp;

use std::sync::{LazyLock, Mutex, PoisonError};

use harness::*;
use shunt_common::routing::RoutingFlags;
use shunt_services::{Family, Protocol};

/// The verifier takes longer than most tests, so they take turns on one node.
static SHARED: LazyLock<Mutex<Node>> = LazyLock::new(|| Mutex::new(Node::load()));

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

/// `--routing auto`, then `direct`.
const ROUTINGS: [RoutingFlags; 2] = [RoutingFlags::empty(), RoutingFlags::DIRECT];

fn each_routing(mut test: impl FnMut(&mut Node)) {
    for routing in ROUTINGS {
        println!("{routing:?}");
        each_family(|node| {
            node.set_routing(routing);
            test(node);
        });
    }
}

fn each_routing_and_protocol(mut test: impl FnMut(&mut Node, Protocol)) {
    for protocol in PROTOCOLS {
        println!("{protocol:?}");
        each_routing(|node| test(node, protocol));
    }
}
