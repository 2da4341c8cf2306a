//! How long flows are kept, and what they survive.

use std::time::Duration;

use shunt_common::flow::TCP_TABLE;
use shunt_services::{Protocol, Service};

use crate::{harness::*, *};

#[test]
fn an_idle_flow_is_removed_by_its_timer_and_no_sooner() {
    each_protocol(|node, protocol| {
        let timeout = match protocol {
            Protocol::Tcp => 24 * 3600,
            Protocol::Udp => 120,
            Protocol::Sctp => 600,
        };
        let connection = node.connect(SNAT, protocol);
        // Either direction keeps the flow alive.
        for packet in [connection.reply(), connection.request()] {
            node.idle_for(timeout - 15);
            node.carry(&connection, &packet);
        }
        assert_eq!(node.established_entries(), 2);
        node.idle_for(timeout + 1);
        assert_eq!(node.established_entries() + node.maps.flows.new.count().unwrap(), 0);
    });
}

#[test]
fn an_unanswered_flow_lapses() {
    each_protocol(|node, protocol| {
        node.serve(&node.service_for(SNAT, protocol));
        let connection = node.open(40_000, SNAT, protocol);
        node.idle_for(31);
        node.run(Hook::In(UPLINK), &connection.reply().bytes()).assert_untouched(&[]);
    });
}

#[test]
fn half_a_flow_does_not_outlive_its_timer() {
    each_family(|node| {
        node.connect(SNAT, Protocol::Udp);
        let table = &node.maps.flows.udp;
        let (reply, _) = table.entries().unwrap().into_iter().find(|(_, entry)| entry.flow.is_reply()).unwrap();
        table.delete(&reply).unwrap();
        node.idle_for(0);
        assert_eq!(node.established_entries(), 0);
        node.connect(SNAT, Protocol::Udp);
    });
}

#[test]
fn a_flood_of_new_flows_costs_no_established_one() {
    each_family(|node| {
        let connection = node.connect(SNAT, Protocol::Tcp);
        // Each flow has two entries, so this fills the table twice.
        for port in 0..node.maps.flows.new.capacity().min(0xffff) as u16 {
            let syn = node.first_packet(port, Way { client: STRANGER, ..SNAT }, Protocol::Tcp);
            assert_eq!(node.run(Hook::In(UPLINK), &syn.bytes()).verdict, Verdict::Redirect);
        }
        assert_eq!(node.established_entries(), 2);
        node.assert_carries(&connection);
        node.connect_from(40_001, SNAT, Protocol::Tcp);
    });
}

#[test]
fn a_full_table_is_counted_and_its_overflow_still_served() {
    each_family(|node| {
        let oldest = node.connect(FROM_POD, Protocol::Tcp);
        let full = |node: &Node| node.counters().table_full[TCP_TABLE as usize];
        let before = full(node);
        for port in 1..MAX_FLOWS as u16 {
            node.connect_from(port, FROM_POD, Protocol::Tcp);
        }
        assert_eq!(full(node), before);
        let overflow = node.connect_from(40_001, FROM_POD, Protocol::Tcp);
        assert_eq!(full(node), before + 1);
        node.assert_carries(&overflow);
        node.assert_carries(&oldest);
        // UDP has a table of its own.
        node.connect(FROM_POD, Protocol::Udp);
        assert_eq!(node.established_entries(), 2 * MAX_FLOWS as usize + 2);
    });
}

#[test]
fn a_udp_flow_stays_with_a_serving_backend_and_leaves_any_other() {
    for way in [SNAT, BY_NODE_PORT, FROM_POD, FROM_NODE] {
        each_family(|node| {
            let connection = node.connect(way, Protocol::Udp);
            for _ in 0..10 {
                node.serve(&node.service(Protocol::Udp, &[REMOTE_POD, SPARE_POD]));
                node.assert_carries(&connection);
                node.serve(&node.service(Protocol::Udp, &[REMOTE_POD]));
            }
            let moved = node.connect(Way { backend: SPARE_POD, ..way }, Protocol::Udp);
            assert_eq!(moved.client, connection.client);
            node.cross(way.back.hooks, &connection.reply().bytes()).assert_untouched(&[]);

            node.plan(&node.service(Protocol::Udp, &[]).name, None);
            node.cross(way.there.hooks, &moved.request().bytes()).assert_untouched(&[]);
        });
    }
}

#[test]
fn affinity_keeps_a_client_with_its_backend_while_that_is_selected() {
    each_protocol(|node, protocol| {
        for (first_port, backend, other) in [(1000, REMOTE_POD, SPARE_POD), (2000, SPARE_POD, NARROW_POD)] {
            let affinity = Some(Duration::from_secs(600));
            node.serve(&Service { affinity, ..node.service(protocol, &[backend]) });
            node.open(first_port, Way { backend, ..SNAT }, protocol);
            node.serve(&Service { affinity, ..node.service(protocol, &[backend, other]) });
            for port in first_port + 1..first_port + 20 {
                node.open(port, Way { backend, ..BY_NODE_PORT }, protocol);
            }
        }
    });
}
