//! How long flows are kept, and what they survive.

use std::time::Duration;

use shunt::datapath::{SizeOverrides, flows::conntrack::Conntrack};
use shunt_common::{time, wire::Proto};
use shunt_services::{Protocol, Service, ServiceName};

use crate::{harness::*, *};

/// A flow that both ends have gone on using.
fn stream(node: &mut Node, protocol: Protocol) -> Connection {
    let connection = node.connect(SNAT, protocol);
    node.idle_for(3);
    node.assert_carries(&connection);
    connection
}

#[test]
fn an_idle_flow_expires_at_its_timeout_also_when_the_clock_wraps() {
    for seconds_to_wrap in [1, 100, 1000, 100_000, 10_000_000] {
        each_protocol(|node, protocol| {
            let timeout = match protocol {
                Protocol::Tcp => 24 * 3600,
                Protocol::Udp => 120,
                Protocol::Sctp => 600,
            };
            node.set_clock(time::seconds(seconds_to_wrap).wrapping_neg());
            let connection = stream(node, protocol);
            // Either direction keeps the flow alive.
            for packet in [connection.reply(), connection.request()] {
                node.idle_for(timeout - 15);
                node.carry(&connection, &packet);
            }
            assert_eq!(node.live_entries(), 2);
            node.idle_for(timeout + 1);
            let tickets = node.maps.flows.read_usage().unwrap().map(|usage| usage.queues.map(|ends| ends.length()));
            assert_eq!((node.entries(), tickets), (0, [[0; 5]; 2]));
        });
    }
}

#[test]
fn an_unanswered_flow_lapses() {
    each_protocol(|node, protocol| {
        node.serve(&node.service_for(SNAT, protocol));
        let connection = node.open(40_000, SNAT, protocol);
        node.skip(if protocol == Protocol::Udp { 31 } else { 121 });
        node.run(Hook::In(UPLINK), &connection.reply().bytes()).assert_untouched(&[]);
        assert_eq!(node.entries(), 0);
    });
}

#[test]
fn half_a_flow_does_not_outlive_its_ticket() {
    each_family(|node| {
        node.connect(SNAT, Protocol::Tcp);
        let table = &node.maps.flows.conntrack;
        let (reply, _) = table.entries().unwrap().into_iter().find(|(_, entry)| entry.rule.is_reply()).unwrap();
        table.delete(&reply).unwrap();
        node.idle_for(75);
        assert_eq!(node.entries(), 0);
        node.connect(SNAT, Protocol::Tcp);
    });
}

#[test]
fn new_flows_remove_the_expired_while_the_agent_is_down() {
    each_family(|node| {
        node.serve(&node.service_for(SNAT, Protocol::Udp));
        for round in 0..5 {
            (0..200).for_each(|port| _ = node.open(1000 * round + port, SNAT, Protocol::Udp));
            assert_eq!(node.entries(), 400);
            node.skip(35);
        }
        assert_eq!(node.usage(Proto::UDP).evicted, [0; 8]);
        assert!(node.maps.flows.tickets.count().unwrap() <= 200 / 16 + 2);
    });
}

#[test]
fn flows_survive_a_resize_and_the_filters_renewal() {
    each_way(|node, way, protocol| {
        let connection = node.connect(way, protocol);
        let conntrack = node.size_tables(&SizeOverrides::default());
        (0..3).for_each(|_| conntrack.refresh_filter().unwrap());
        node.assert_carries(&connection);
    });
    for (flows, capacity) in [(2000, 8000), (1000, 4096), (300_000, 1_200_000)] {
        each_family(|node| {
            let connection = node.connect(SNAT, Protocol::Tcp);
            resize(node, flows).refresh_filter().unwrap();
            assert_eq!(node.maps.flows.conntrack.capacity(), capacity);
            node.assert_carries(&connection);
            node.idle_for(25 * 3600);
            assert_eq!(node.entries(), 0);
        });
    }
}

fn resize(node: &mut Node, flows: u32) -> Conntrack {
    node.size_tables(&SizeOverrides { max_tcp_flows: Some(flows), max_udp_flows: Some(flows), ..Default::default() })
}

#[test]
fn a_flow_that_ends_in_the_second_slot_is_not_revived() {
    each_family(|node| {
        node.serve(&node.service_for(SNAT, Protocol::Tcp));
        let [kept, ended, reopened] = [40_000, 40_001, 40_002].map(|port| node.connect_from(port, SNAT, Protocol::Tcp));
        resize(node, 2000);
        let by_slot = |node: &Node| {
            let first = node.maps.flows.conntrack.count().unwrap();
            [first, node.entries() - first]
        };
        assert_eq!(by_slot(node), [0, 6]);

        node.carry(&ended, &ended.client_segment(RST, CLIENT_SEQ));
        node.close(&reopened);
        let successor = node.connect_from(40_002, SNAT, Protocol::Tcp);
        node.idle_for(75);
        // The second resize must wait, since the first one's map still has a flow.
        for flows in [2000, 9000] {
            resize(node, flows);
            assert_eq!((by_slot(node), node.maps.flows.conntrack.capacity()), ([2, 2], 8000));
            for packet in [ended.request(), ended.reply(), reopened.reply()] {
                node.run(Hook::In(UPLINK), &packet.bytes()).assert_untouched(&[]);
            }
            node.assert_carries(&kept);
            node.assert_carries(&successor);
        }

        node.close(&kept);
        node.idle_for(75);
        resize(node, 9000);
        assert_eq!((by_slot(node), node.maps.flows.conntrack.capacity()), ([0, 2], 36_000));
        node.run(Hook::In(UPLINK), &kept.reply().bytes()).assert_untouched(&[]);
        node.assert_carries(&successor);
        node.assert_counts_are_right();
    });
}

#[test]
fn a_udp_flow_leaves_its_service_when_the_address_passes_to_another() {
    each_family(|node| {
        let old = node.connect(SNAT, Protocol::Udp);
        let mut previous = node.service_for(SNAT, Protocol::Udp);
        previous.ports[0].frontends.iter_mut().for_each(|frontend| frontend.address.set_port(81));
        let mut next = node.service(Protocol::Udp, &[REMOTE_POD, SPARE_POD]);
        next.name = ServiceName::new("test", "next");
        next.ports[0].endpoints[0].in_cluster_set = shunt_services::Selection::Terminating;
        node.serve(&next);
        node.serve(&previous);
        node.open(old.client.port(), Way { backend: SPARE_POD, ..SNAT }, Protocol::Udp);
    });
}

#[test]
fn a_udp_flow_stays_with_a_serving_backend_and_leaves_any_other() {
    for way in [SNAT, BY_NODE_PORT] {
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
