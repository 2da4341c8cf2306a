//! When an idle flow is forgotten, to the second.

use shunt_common::{conntrack::Timeouts, time::seconds};
use shunt_services::Protocol::{Tcp, Udp};

use crate::{harness::*, *};

const CONFIGURED: Timeouts =
    Timeouts { established: seconds(7000), close_wait: seconds(500), udp: seconds(9), udp_stream: seconds(45) };

/// The flow that `prepare` leaves is there a second before `timeout`, and gone a second after it.
fn assert_lasts(timeout: u32, timeouts: Timeouts, prepare: impl Fn(&mut Node) -> Connection) {
    for (idle, is_kept) in [(timeout - 1, true), (timeout + 1, false)] {
        each_family(|node| {
            node.maps.flows.timeouts.put(&0, &timeouts).unwrap();
            node.stop_clock();
            let connection = prepare(node);
            node.advance(seconds(idle));
            // Unlike a plain segment, this has the programs look at the whole flow.
            let transport = ongoing(connection.protocol, FIN | ACK, BACKEND_SEQ, CLIENT_SEQ);
            let probe = Packet { transport, ..connection.reply() };
            if is_kept {
                node.carry(&connection, &probe);
            } else {
                node.cross(connection.way.back.hooks, &probe.bytes()).assert_untouched(&[]);
                assert_eq!(node.entries(), 0);
            }
        });
    }
    // With no packet, its ticket finds it: one comes up at least every two minutes.
    each_family(|node| {
        node.maps.flows.timeouts.put(&0, &timeouts).unwrap();
        prepare(node);
        node.idle_for(timeout - 2);
        assert_eq!(node.entries(), 2);
        node.idle_for(121);
        assert_eq!(node.entries(), 0);
    });
}

fn after(packets: fn(&Connection) -> Vec<Packet>) -> impl Fn(&mut Node) -> Connection {
    move |node| {
        let connection = node.connect(SNAT, Tcp);
        packets(&connection).iter().for_each(|packet| drop(node.carry(&connection, packet)));
        connection
    }
}

#[test]
fn unacknowledged_data_lasts_for_300_seconds() {
    assert_lasts(300, Timeouts::USUAL, after(|flow| vec![flow.request().carrying(10)]));
    assert_lasts(300, Timeouts::USUAL, after(|flow| vec![flow.reply().carrying(10)]));
    assert_lasts(
        300,
        Timeouts::USUAL,
        after(|flow| vec![flow.request().carrying(10), flow.backend_ack(CLIENT_SEQ + 9)]),
    );
}

#[test]
fn an_unanswered_fin_lasts_for_120_seconds() {
    assert_lasts(120, Timeouts::USUAL, after(|flow| vec![flow.client_segment(FIN | ACK, CLIENT_SEQ)]));
    assert_lasts(120, Timeouts::USUAL, after(|flow| vec![flow.backend_segment(FIN | ACK, BACKEND_SEQ)]));
}

#[test]
fn an_open_connection_lasts_as_configured() {
    for (timeout, timeouts) in [(24 * 3600, Timeouts::USUAL), (7000, CONFIGURED)] {
        assert_lasts(timeout, timeouts, after(|_| Vec::new()));
        // The client's numbers wrap on the way.
        let acknowledged =
            |flow: &Connection| vec![flow.request().carrying(200), flow.backend_ack(CLIENT_SEQ.wrapping_add(200))];
        assert_lasts(timeout, timeouts, after(acknowledged));
    }
}

#[test]
fn a_half_closed_connection_lasts_as_configured() {
    for (timeout, timeouts) in [(3600, Timeouts::USUAL), (500, CONFIGURED)] {
        let half_close =
            |flow: &Connection| vec![flow.client_segment(FIN | ACK, CLIENT_SEQ), flow.backend_ack(CLIENT_SEQ + 1)];
        assert_lasts(timeout, timeouts, after(half_close));
    }
}

#[test]
fn a_udp_exchange_lasts_as_configured() {
    for (timeout, timeouts) in [(30, Timeouts::USUAL), (9, CONFIGURED)] {
        assert_lasts(timeout, timeouts, |node| node.connect(SNAT, Udp));
    }
}

#[test]
fn a_udp_stream_lasts_as_configured() {
    for (timeout, timeouts) in [(120, Timeouts::USUAL), (45, CONFIGURED)] {
        each_family(|node| {
            node.maps.flows.timeouts.put(&0, &timeouts).unwrap();
            let connection = node.connect(SNAT, Udp);
            node.skip(3);
            node.assert_carries(&connection);
            node.idle_for(timeout - 2);
            node.carry(&connection, &connection.reply());
            node.idle_for(timeout + 1);
            assert_eq!(node.entries(), 0);
        });
    }
}
