//! A TCP flow ends when its endpoints end it, and not before.

use shunt_services::Protocol::Tcp;

use crate::{harness::*, *};

/// Longer than a closed flow is kept.
const A_WHILE: u32 = 75;

#[test]
fn a_reset_in_sequence_ends_the_flow() {
    for is_from_client in [true, false] {
        each_family(|node| {
            let connection = node.connect(SNAT, Tcp);
            let [client, backend] =
                [connection.client_segment(RST, CLIENT_SEQ), connection.backend_segment(RST, BACKEND_SEQ)];
            node.carry(&connection, if is_from_client { &client } else { &backend });
            node.idle_for(11);
            assert_eq!(node.live_entries(), 0);
            node.run(Hook::In(UPLINK), &connection.request().bytes()).assert_untouched(&[]);
        });
    }
}

#[test]
fn a_reset_out_of_window_is_forwarded_and_ends_nothing() {
    each_family(|node| {
        let connection = node.connect(SNAT, Tcp);
        for offset in [1, 100_000, 1 << 31, 100_000_u32.wrapping_neg()] {
            for flags in [RST, RST | ACK] {
                node.carry(&connection, &connection.client_segment(flags, CLIENT_SEQ.wrapping_add(offset)));
                node.carry(&connection, &connection.backend_segment(flags, BACKEND_SEQ.wrapping_add(offset)));
            }
        }
        node.idle_for(A_WHILE);
        node.assert_carries(&connection);
    });
}

#[test]
fn a_stray_segment_does_not_make_way_for_a_stray_reset() {
    for (flags, ahead) in
        [SYN, SYN | ACK, ACK, FIN | ACK].into_iter().flat_map(|flags| [(flags, 1 << 22), (flags, 1 << 30)])
    {
        each_family(|node| {
            println!("flags {flags:#x}, {ahead} ahead");
            let (connection, stray) = (node.connect(SNAT, Tcp), CLIENT_SEQ.wrapping_add(ahead));
            node.carry(&connection, &connection.client_segment(flags, stray));
            node.carry(&connection, &connection.client_segment(RST, stray));
            node.carry(&connection, &connection.client_segment(RST, stray + 1));
            node.idle_for(A_WHILE);
            node.assert_carries(&connection);
        });
    }
}

#[test]
fn a_reset_that_the_backend_challenges_ends_nothing() {
    each_family(|node| {
        let connection = node.connect(SNAT, Tcp);
        node.carry(&connection, &connection.request().carrying(500));
        node.carry(&connection, &connection.client_segment(RST, CLIENT_SEQ.wrapping_add(250)));
        node.carry(&connection, &connection.reply());
        node.idle_for(A_WHILE);
        node.assert_carries(&connection);
    });
}

#[test]
fn one_fin_leaves_the_flow_open_and_two_end_it() {
    for way in WAYS {
        each_family(|node| {
            let connection = node.connect(way, Tcp);
            node.carry(&connection, &connection.client_segment(FIN | ACK, CLIENT_SEQ));
            node.carry(&connection, &connection.backend_ack(CLIENT_SEQ + 1));
            node.idle_for(3500);
            node.carry(&connection, &connection.backend_segment(FIN | ACK, BACKEND_SEQ));
            node.carry(&connection, &connection.client_segment(ACK, CLIENT_SEQ + 1));
            node.idle_for(A_WHILE);
            assert_eq!(node.entries(), 0);
        });
    }
}

#[test]
fn a_reused_port_reaches_a_live_backend_at_its_first_syn() {
    let endings: [fn(&mut Node, &Connection); 3] = [
        Node::close,
        |node, connection| drop(node.carry(connection, &connection.client_segment(RST, CLIENT_SEQ))),
        // The client went away without a word.
        |_, _| (),
    ];
    for (way, end) in [SNAT, BY_NODE_PORT].into_iter().flat_map(|way| endings.map(|end| (way, end))) {
        each_family(|node| {
            let old = node.connect(way, Tcp);
            end(node, &old);
            let new = node.connect(Way { backend: SPARE_POD, ..way }, Tcp);
            assert_eq!(new.client, old.client);
            node.idle_for(A_WHILE);
            node.assert_carries(&new);
            assert_eq!(node.live_entries(), 2);
        });
    }
}

#[test]
fn a_repeated_syn_keeps_its_backend_and_port_while_that_is_selected() {
    each_family(|node| {
        node.serve(&node.service_for(SNAT, Tcp));
        let first = node.open(40_000, SNAT, Tcp);
        node.serve(&node.service(Tcp, &[REMOTE_POD, SPARE_POD]));
        for _ in 0..20 {
            assert_eq!(node.open(40_000, SNAT, Tcp).source, first.source);
        }
        node.connect(Way { backend: SPARE_POD, ..SNAT }, Tcp);
    });
}

#[test]
fn a_connection_outlives_its_backends_place_in_the_service() {
    each_family(|node| {
        let connection = node.connect(SNAT, Tcp);
        let service = node.service(Tcp, &[SPARE_POD]);
        node.serve(&service);
        node.assert_carries(&connection);
        node.plan(&service.name, None);
        node.assert_carries(&connection);
    });
}

#[test]
fn only_a_client_that_heard_the_syn_ack_establishes_a_flow() {
    each_family(|node| {
        node.serve(&node.service_for(SNAT, Tcp));
        let connection = node.open(40_000, SNAT, Tcp);
        node.carry(&connection, &connection.request());
        node.carry(&connection, &connection.backend_segment(SYN | ACK, BACKEND_SEQ - 1));
        let guess = Packet { transport: Transport::tcp(ACK, CLIENT_SEQ, 1 << 31), ..connection.request() };
        node.carry(&connection, &guess);
        assert_eq!(node.live_entries(), 0);
        node.carry(&connection, &connection.request());
        assert_eq!(node.live_entries(), 2);
    });
}
