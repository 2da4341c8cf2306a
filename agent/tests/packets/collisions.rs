//! No two flows may look alike after translation.

use std::collections::{BTreeSet, HashMap};

use shunt::datapath::DEFAULT_DSR_PORT;
use shunt_common::{node::PortRange, report::Reason, time};
use shunt_services::{Family, Protocol, ServiceName};

use crate::{harness::*, *};

/// Leaves SNAT the ports from 1024 to 1027, and from 65532 up: the others are NodePorts.
fn leave_eight_ports(node: &Node) {
    let others = PortRange { first: 1028, last: 65_531 };
    node.configure(|config| (config.reserved_ports, config.node_ports) = (others, others));
}

/// Sends first packets until one gets a port. With so few, the search can miss the free one.
fn take_a_port(node: &mut Node, port: u16, protocol: Protocol) -> Connection {
    let first = node.first_packet(port, SNAT, protocol).bytes();
    assert!((0..5000).any(|_| node.run(Hook::In(UPLINK), &first).verdict != Verdict::Drop));
    node.connect_from(port, SNAT, protocol)
}

/// The backend closes first, and so keeps the tuple in TIME_WAIT.
fn close_at_backend(node: &mut Node, connection: &Connection) {
    node.carry(connection, &connection.backend_segment(FIN | ACK, BACKEND_SEQ));
    let transport = Transport::tcp(FIN | ACK, CLIENT_SEQ, BACKEND_SEQ + 1);
    node.carry(connection, &Packet { transport, ..connection.request() });
}

#[test]
fn no_port_is_reused_while_its_backend_holds_it_in_time_wait() {
    // Whether or not the table has room to remember the closed flows.
    for room in [100_000, 1000] {
        in_family(Family::V4, |node| {
            node.limit_flows(room, room);
            node.serve(&node.service_for(SNAT, Protocol::Tcp));
            let mut closed_at = HashMap::new();
            for flow in 0..75_000 {
                if flow % 600 == 0 {
                    node.skip(1);
                }
                let syn = Packet { src: nth_client(node.family, flow), ..node.first_packet(0, SNAT, Protocol::Tcp) };
                let connection = node.open_with(&syn, SNAT, Protocol::Tcp);
                node.establish(&connection);
                close_at_backend(node, &connection);
                let (port, now) = (connection.source.port(), node.now());
                let rest = closed_at.insert(port, now).map(|then| time::since(then, now));
                assert!(rest.is_none_or(|rest| rest > time::seconds(60)), "port {port} was free for {rest:?} ticks");
            }
        });
    }
}

#[test]
fn one_backend_takes_sixty_thousand_connections() {
    in_family(Family::V4, |node| {
        node.limit_flows(100_000, 100_000);
        node.serve(&node.service_for(SNAT, Protocol::Tcp));
        let (syn, count) = (node.first_packet(0, SNAT, Protocol::Tcp), 60_000);
        let open =
            |index| node.open_with(&Packet { src: nth_client(Family::V4, index), ..syn.clone() }, SNAT, Protocol::Tcp);
        let ports: BTreeSet<u16> = (0..count).map(open).map(|connection| connection.source.port()).collect();
        assert_eq!((ports.len(), ports.range(30_000..32_768).count()), (count as usize, 0));
    });
}

#[test]
fn a_reply_to_a_datagram_that_left_from_a_node_ports_number_is_no_new_flow() {
    each_family(|node| {
        node.serve(&node.service_for(BY_NODE_PORT, Protocol::Udp));
        let question = Packet::new(node.at(NODE, NODE_PORT), node.at(OTHER_CLIENT, 53), Transport::UDP);
        node.run(Hook::Out(UPLINK), &question.bytes()).assert_untouched(&[]);
        // Netfilter knows it for a reply, and so does not look at the directive.
        node.assert_directs(UPLINK, &question.between(question.dst, question.src), node.masquerade_to(REMOTE_POD));
        assert_eq!(node.entries(), 0);
        node.connect_from(54, Way { client: OTHER_CLIENT, ..BY_NODE_PORT }, Protocol::Udp);
    });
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
        node.serve(&node.service_for(SNAT, protocol));
        leave_eight_ports(node);
        let old: Vec<_> = (0..8).map(|port| take_a_port(node, 40_000 + port, protocol)).collect();
        let ports: BTreeSet<u16> = old.iter().map(|connection| connection.source.port()).collect();
        assert_eq!(ports, (1024..1028).chain(65_532..=u16::MAX).collect());
        let ninth = node.first_packet(41_000, SNAT, protocol);
        node.run(Hook::In(UPLINK), &ninth.bytes()).assert_dropped(Reason::PORTS_EXHAUSTED);
        old.iter().for_each(|connection| node.assert_carries(connection));
        // Each backend has the whole range.
        node.serve(&node.service(protocol, &[SPARE_POD]));
        node.configure(|config| config.reserved_ports = RESERVED_PORTS);
        node.connect_from(41_000, Way { backend: SPARE_POD, ..SNAT }, protocol);
    });
}

#[test]
fn a_reset_flows_port_is_reused_at_once() {
    each_family(|node| {
        node.serve(&node.service_for(SNAT, Protocol::Tcp));
        leave_eight_ports(node);
        let old: Vec<_> = (0..8).map(|port| take_a_port(node, 40_000 + port, Protocol::Tcp)).collect();
        node.carry(&old[0], &old[0].client_segment(RST, CLIENT_SEQ));
        let new = take_a_port(node, 41_000, Protocol::Tcp);
        assert_eq!(new.source, old[0].source);
        // The old client must not reach the new one's connection.
        node.run(Hook::In(UPLINK), &old[0].request().bytes()).assert_untouched(&[]);
        old[1..].iter().chain([&new]).for_each(|connection| node.assert_carries(connection));
    });
}

#[test]
fn one_port_to_two_services_with_one_backend_makes_two_flows() {
    each_protocol(|node, protocol| {
        let first = node.connect(DIRECT, protocol);
        let mut twin = node.service_for(DIRECT, protocol);
        twin.name = ServiceName::new("test", "twin");
        twin.ports[0].frontends.iter_mut().for_each(|frontend| frontend.address.set_port(81));
        node.serve(&twin);
        let way = Way { frontend: (LOAD_BALANCER, 81), disguise: Some(CLIENT), ..DIRECT };
        let second = node.connect_from(first.client.port(), way, protocol);
        assert_ne!(first.source, second.source);
        node.assert_carries(&first);
        node.assert_carries(&second);
    });
}

#[test]
fn a_direct_connection_with_a_translated_tuple_is_moved_aside() {
    each_protocol(|node, protocol| {
        let first = node.connect(DIRECT, protocol);
        let way = Way { frontend: (LOCAL_POD, BACKEND_PORT), disguise: Some(CLIENT), released: None, ..RELEASED_DNAT };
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
        let (there, back) = (Leg::stack(&[Hook::Out(UPLINK)]), Leg::stack(&[Hook::In(UPLINK)]));
        let way = Way { client: NODE, frontend: (REMOTE_POD, BACKEND_PORT), there, back, ..SNAT };
        let own = node.connect_from(first.source.port(), way, protocol);
        assert_ne!(first.source, own.source);
        node.assert_carries(&first);
        node.assert_carries(&own);
    });
}

#[test]
fn a_tuple_that_the_backend_already_knows_is_given_back() {
    each_family(|node| {
        node.serve(&node.service_for(DIRECT, Protocol::Tcp));
        let contested = node.open(40_000, DIRECT, Protocol::Tcp);
        // The backend answers the SYN as part of an older, direct connection.
        node.carry(&contested, &contested.backend_segment(ACK, 777));
        let reset = contested.client_segment(RST, CLIENT_SEQ);
        let (leg, harmless) = contested.translation(&contested.client_segment(RST, 0));
        let outcome = node.cross(leg.hooks, &reset.bytes());
        assert_eq!((outcome.verdict, &outcome.reasons[..]), (leg.verdict, &[Reason::PORT_CONTESTED][..]));
        assert_eq!(outcome.packet, harmless.bytes());
        node.cross(leg.hooks, &contested.request().bytes()).assert_dropped(Reason::PORT_CONTESTED);
        let older = contested.backend_segment(ACK, 777).carrying(10);
        node.cross(DIRECT.back.hooks, &older.bytes()).assert_untouched(&[]);

        let moved = node.connect_from(40_000, Way { disguise: Some(CLIENT), ..DIRECT }, Protocol::Tcp);
        assert_ne!(moved.source, contested.source);
        node.cross(DIRECT.back.hooks, &older.bytes()).assert_untouched(&[]);
    });
}
