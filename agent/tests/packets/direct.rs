//! `--routing direct`.

use shunt_common::routing::RoutingFlags;
use shunt_services::Protocol;

use crate::{harness::*, *};

#[test]
fn an_outside_client_skips_the_stack_both_ways() {
    for way in [DIRECT, DIRECT_MASQUERADED] {
        each_protocol(|node, protocol| {
            node.set_routing(RoutingFlags::DIRECT);
            let connection = node.connect(way, protocol);
            for _ in 0..3 {
                assert_eq!(node.carry(&connection, &connection.request()).macs[0], LOCAL_POD_VETH.neighbour_mac());
                node.carry(&connection, &connection.reply());
            }
            assert_eq!(node.entries(), 2);
        });
    }
}

#[test]
fn pods_and_nodes_that_need_the_stack_still_cross_it() {
    each_family(|node| {
        node.set_routing(RoutingFlags::DIRECT);
        let (there, back) = (
            &[Hook::In(CLIENT_POD_VETH), Hook::Out(LOCAL_POD_VETH)],
            &[Hook::In(LOCAL_POD_VETH), Hook::Out(CLIENT_POD_VETH)],
        );
        let (there, back) = (Leg { hooks: there, ..FROM_POD.there }, Leg { hooks: back, ..FROM_POD.back });
        node.connect(Way { client: CLIENT_POD, there, back, ..TO_LOCAL_POD }, Protocol::Tcp);

        let old = node.connect(DIRECT, Protocol::Tcp);
        node.set_routing(RoutingFlags::DIRECT | RoutingFlags::STACK);
        node.connect_from(40_001, TO_LOCAL_POD, Protocol::Tcp);
        node.assert_carries(&old);
    });
}
