//! No two flows may look alike after translation.

use std::collections::BTreeSet;

use shunt::datapath::DEFAULT_DSR_PORT;
use shunt_common::{node::PortRange, report::Reason};
use shunt_services::{Protocol, ServiceName};

use crate::{harness::*, *};

/// Leaves SNAT the ports from 1024 to 1027, and from 65532 up.
fn leave_eight_ports(node: &Node) {
    node.configure(|config| config.reserved_ports = PortRange { first: 1028, last: 65_531 });
}

#[test]
fn snat_ports_are_distinct_and_outside_the_reserved_range() {
    each_protocol(|node, protocol| {
        node.serve(&node.service_for(SNAT, protocol));
        let ports: BTreeSet<u16> =
            (0..400).map(|port| node.open(40_000 + port, SNAT, protocol).source.port()).collect();
        assert_eq!(ports.len(), 400);
        let (low, high) =
            (ports.range(1024..RESERVED_PORTS.first).count(), ports.range(RESERVED_PORTS.last + 1..).count());
        assert!(low > 0 && high > 0 && low + high == 400 && !ports.contains(&DEFAULT_DSR_PORT), "{ports:?}");
    });
}

#[test]
fn exhaustion_is_counted_and_harms_no_old_flow() {
    each_protocol(|node, protocol| {
        leave_eight_ports(node);
        node.serve(&node.service_for(SNAT, protocol));
        let old: Vec<_> = (0..8).map(|port| node.connect_from(40_000 + port, SNAT, protocol)).collect();
        let ports: BTreeSet<u16> = old.iter().map(|connection| connection.source.port()).collect();
        assert_eq!(ports, (1024..1028).chain(65_532..=u16::MAX).collect());
        let ninth = node.first_packet(41_000, SNAT, protocol);
        node.run(Hook::In(UPLINK), &ninth.bytes()).assert_dropped(Reason::PORTS_EXHAUSTED);
        old.iter().for_each(|connection| node.assert_carries(connection));
        // Each backend has the whole range.
        node.serve(&node.service(protocol, &[SPARE_POD]));
        node.connect_from(41_000, Way { backend: SPARE_POD, ..SNAT }, protocol);
    });
}

#[test]
fn a_closed_flows_port_is_reused_at_once() {
    each_family(|node| {
        leave_eight_ports(node);
        node.serve(&node.service_for(SNAT, Protocol::Tcp));
        let old: Vec<_> = (0..8).map(|port| node.connect_from(40_000 + port, SNAT, Protocol::Tcp)).collect();
        node.carry(&old[0], &old[0].client_segment(RST, CLIENT_SEQ));
        let new = node.connect_from(41_000, SNAT, Protocol::Tcp);
        assert_eq!(new.source, old[0].source);
        // The old client must not reach the new one's connection.
        node.run(Hook::In(UPLINK), &old[0].request().bytes()).assert_untouched(&[]);
        old[1..].iter().chain([&new]).for_each(|connection| node.assert_carries(connection));
    });
}

#[test]
fn one_port_to_two_services_with_one_backend_makes_two_flows() {
    each_protocol(|node, protocol| {
        let first = node.connect(FROM_POD, protocol);
        let mut twin = node.service_for(FROM_POD, protocol);
        twin.name = ServiceName::new("test", "twin");
        twin.ports[0].frontends.iter_mut().for_each(|frontend| frontend.address.set_port(81));
        node.serve(&twin);
        let way = Way { frontend: (CLUSTER_IP, 81), disguise: Some(CLIENT_POD), ..FROM_POD };
        let second = node.connect_from(first.client.port(), way, protocol);
        assert_ne!(first.source, second.source);
        node.assert_carries(&first);
        node.assert_carries(&second);
    });
}

#[test]
fn a_direct_connection_with_a_translated_tuple_is_moved_aside() {
    each_protocol(|node, protocol| {
        let first = node.connect(FROM_POD, protocol);
        let way = Way { frontend: (REMOTE_POD, BACKEND_PORT), disguise: Some(CLIENT_POD), ..FROM_POD };
        let direct = node.connect_from(first.client.port(), way, protocol);
        assert_ne!(first.source, direct.source);
        node.assert_carries(&first);
        node.assert_carries(&direct);
    });
}

#[test]
fn the_nodes_own_connection_is_moved_off_a_snat_port() {
    each_protocol(|node, protocol| {
        let first = node.connect(SNAT, protocol);
        let (there, back) =
            (Leg { verdict: Verdict::Pass, ..FROM_NODE.there }, Leg { verdict: Verdict::Pass, ..FROM_NODE.back });
        let way = Way { frontend: (REMOTE_POD, BACKEND_PORT), there, back, ..FROM_NODE };
        let own = node.connect_from(first.source.port(), way, protocol);
        assert_ne!(first.source, own.source);
        node.assert_carries(&first);
        node.assert_carries(&own);
    });
}

#[test]
fn a_tuple_that_the_backend_already_knows_is_given_back() {
    each_family(|node| {
        node.serve(&node.service_for(FROM_POD, Protocol::Tcp));
        let contested = node.open(40_000, FROM_POD, Protocol::Tcp);
        // The backend answers the SYN as part of an older, direct connection.
        node.carry(&contested, &contested.backend_segment(ACK, 777));
        let reset = contested.client_segment(RST, CLIENT_SEQ);
        node.cross(FROM_POD.there.hooks, &reset.bytes()).assert_dropped(Reason::PORT_CONTESTED);
        let older = contested.backend_segment(ACK, 777).carrying(10);
        node.cross(FROM_POD.back.hooks, &older.bytes()).assert_untouched(&[]);

        let moved = node.connect_from(40_000, Way { disguise: Some(CLIENT_POD), ..FROM_POD }, Protocol::Tcp);
        assert_ne!(moved.source, contested.source);
        node.cross(FROM_POD.back.hooks, &older.bytes()).assert_untouched(&[]);
    });
}
