//! The kernel's conntrack misses most segments of a TCP connection that takes shortcuts, and must still keep and end it.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use shunt_lab::*;
use socket2::{Domain, SockRef, Type};

use super::{taken, warm};
use crate::{conntrack::sequence_numbers, support::*};

const PORT: u16 = 9100;
const MEBIBYTE: usize = 1 << 20;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_fin_and_a_rst_count_after_gibibytes).on(Wiring::ROUTED.offloaded()),
        scenario!(a_connection_that_falls_idle_keeps_its_nat).once(),
        scenario!(the_next_connection_of_a_port_has_none_of_the_last_ones).once(),
        scenario!(a_clients_rst_frees_its_port_for_another_backend).once(),
        scenario!(a_port_that_is_used_again_at_once_gets_no_removed_backend).once(),
        scenario!(a_stray_fin_or_rst_does_not_end_an_idle_connection).also_offloaded(),
        scenario!(a_real_fin_or_rst_gets_through_with_data_lost_or_in_flight).also_offloaded(),
        scenario!(a_rst_after_lost_data_still_ends_the_connection).also_offloaded().also_in_the_vm(),
        scenario!(a_connection_is_followed_no_longer_than_it_lasts).once(),
    ]
}

/// The seconds that the connection from this port has left in n1's conntrack, and its state.
fn entry(lab: &Lab, port: u16) -> (u32, String) {
    let line = lab.n1.run(&format!("conntrack -L -p tcp --orig-port-src {port} 2> /dev/null"));
    let words = Vec::from_iter(line.split_whitespace());
    words.get(2..4).map_or((0, "gone".into()), |found| (found[0].parse().unwrap(), found[1].into()))
}

/// Both ends of a connection from outside to a1.
fn connect(lab: &Lab, to: SocketAddr) -> (TcpStream, TcpStream, u16) {
    let listener = lab.a1.socket(Domain::IPV4, Type::STREAM, 0);
    listener.set_reuse_address(true).unwrap();
    listener.bind(&SocketAddr::new(lab.a1.ip(V4), PORT).into()).unwrap();
    listener.listen(1).unwrap();
    let (port, client) = (fresh_port(), lab.outside.dial(to));
    let client = client.from((lab.outside.ip(V4), port)).socket(Type::STREAM).unwrap();
    client.connect(&to.into()).unwrap();
    let (server, _) = TcpListener::from(listener).accept().unwrap();
    server.set_read_timeout(client.read_timeout().unwrap()).unwrap();
    (client.into(), server, port)
}

fn transfer(mut from: &TcpStream, mut to: &TcpStream, mebibytes: usize) {
    let (sent, mut received) = (vec![7; MEBIBYTE], vec![0; MEBIBYTE]);
    thread::scope(|scope| {
        scope.spawn(|| (0..mebibytes).for_each(|_| from.write_all(&sent).unwrap()));
        (0..mebibytes).for_each(|_| to.read_exact(&mut received).unwrap());
    });
}

/// An upload with shortcuts, so slow that conntrack can still follow the ACKs that it sees.
fn trickle(agent: &Proxy, (client, server): (&TcpStream, &TcpStream), time: Duration) {
    let send = || {
        { client }.write_all(b"?").unwrap();
        { server }.read_exact(&mut [0]).unwrap();
        SockRef::from(server).set_tcp_quickack(true).unwrap();
    };
    warm(agent, send);
    let began = Instant::now();
    while began.elapsed() < time {
        send();
        thread::sleep(Duration::from_millis(2));
    }
}

fn abort(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

fn a_fin_and_a_rst_count_after_gibibytes(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).target_port(PORT).node_port().create();
    let (agent, to) = (lab.proxy(&lab.n1), web.node_port(&lab.n1, V4));
    let (invalid, before) = (lab.n1.count("postrouting", "meta l4proto tcp ct state invalid"), taken(agent));

    let (mut client, mut server, port) = connect(lab, to);
    transfer(&server, &client, 4200);
    server.shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(server.read(&mut [0]).unwrap(), 0);
    wait_eq("the closed connection", "TIME_WAIT", || entry(lab, port).1);

    // Its sequence number is then behind the one that conntrack last saw.
    let (mut client, server, port) = connect(lab, to);
    transfer(&server, &client, 2200);
    abort(server);
    assert_eq!(client.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    assert!(entry(lab, port).0 <= 10, "{:?}", entry(lab, port));
    assert_eq!(invalid.packets(), 0);
    assert!(taken(agent) > before + 50_000.0);
}

fn a_connection_that_falls_idle_keeps_its_nat(lab: &Lab) {
    const SHORT: u32 = 5;
    let set = |name, seconds: u32| {
        lab.n1.temporary_sysctl(&format!("netfilter/nf_conntrack_tcp_timeout_{name}"), &seconds.to_string())
    };
    let _timeouts = [set("unacknowledged", SHORT), set("max_retrans", SHORT), set("close", 1)];
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1]).target_port(PORT).node_port().create());
    let exchange = |(mut from, mut to): (&TcpStream, &TcpStream)| -> io::Result<()> {
        from.write_all(b"?")?;
        to.read_exact(&mut [0])?;
        to.write_all(b"!")?;
        from.read_exact(&mut [0])
    };
    let connections = [(); 3].map(|()| connect(lab, web.node_port(&lab.n1, V4)));
    let [talk, download, upload] = &connections;
    warm(agent, || exchange((&talk.0, &talk.1)).unwrap());
    transfer(&download.1, &download.0, 20);
    // A small buffer makes its window close again and again.
    SockRef::from(&upload.1).set_recv_buffer_size(2048).unwrap();
    transfer(&upload.0, &upload.1, 1);
    for _ in 0..2 {
        thread::sleep(Duration::from_secs(SHORT.into()) + Duration::from_secs(1));
        for (client, server, port) in &connections {
            let (seconds, state) = entry(lab, *port);
            assert!(seconds > 3600 && state == "ESTABLISHED", "port {port}: {state} for {seconds} s");
            exchange((server, client)).unwrap();
        }
    }
    // Nor is it kept for ever.
    let _established = set("established", 2 * SHORT);
    connections.iter().for_each(|(client, server, _)| exchange((client, server)).unwrap());
    connections.iter().for_each(|(.., port)| wait_eq("an idle entry", "gone", || entry(lab, *port).1));
}

fn the_next_connection_of_a_port_has_none_of_the_last_ones(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2]).node_port().annotate("algorithm", "round-robin").create();
    let dial = lab.outside.dial(web.node_port(&lab.n1, V4)).from((lab.outside.ip(V4), fresh_port()));
    let mut backends = Vec::new();
    for _ in 0..6 {
        let stream = dial.tcp();
        backends.push(stream.reply.backend.clone());
        (0..1000).for_each(|_| stream.echo(1000));
        warm(lab.proxy(&lab.n1), || stream.echo(1000));
        assert_eq!(stream.retransmissions(), 0);
        stream.abort();
    }
    assert!(backends.iter().any(|name| *name != backends[0]), "{backends:?}");
}

fn a_clients_rst_frees_its_port_for_another_backend(lab: &Lab) {
    let (agent, _server) = (lab.proxy(&lab.n1), lab.a2.serve(PORT));
    let web = lab.service(&[]).target_port(PORT).node_port().create();
    let to = web.node_port(&lab.n1, V4);
    for round in 0..6 {
        web.set_backends(&[&lab.a1]);
        let (client, server, port) = connect(lab, to);
        trickle(agent, (&client, &server), round * Duration::from_millis(130));
        abort(client);
        wait_eq("the connection that was reset", "CLOSE", || entry(lab, port).1);
        web.set_backends(&[&lab.a2]);
        let next = lab.outside.dial(to).from((lab.outside.ip(V4), port)).tcp();
        assert_eq!((next.reply.backend.as_str(), next.retransmissions()), ("a2", 0), "round {round}");
        next.abort();
    }
}

fn a_port_that_is_used_again_at_once_gets_no_removed_backend(lab: &Lab) {
    let (agent, _server) = (lab.proxy(&lab.n1), lab.a2.serve(PORT));
    let web = lab.service(&[]).target_port(PORT).node_port().create();
    let to = web.node_port(&lab.n1, V4);
    for round in 0..4 {
        web.set_backends(&[&lab.a1]);
        let (client, server, port) = connect(lab, to);
        web.set_backends(&[&lab.a2]);
        trickle(agent, (&client, &server), round * Duration::from_millis(130));
        // The SYN comes before the agent can act on the RST.
        let next = thread::scope(|scope| {
            let mut next = None;
            agent.daemon().while_frozen(|| {
                abort(client);
                next = Some(scope.spawn(|| lab.outside.dial(to).from((lab.outside.ip(V4), port)).tcp()));
                thread::sleep(Duration::from_millis(100));
            });
            next.unwrap().join().unwrap()
        });
        assert_eq!(next.reply.backend, "a2", "round {round}");
        next.abort();
    }
}

fn a_stray_fin_or_rst_does_not_end_an_idle_connection(lab: &Lab) {
    const SHORT: u32 = 3;
    const STRAYS: &str = r#"shunt_drops_total{reason="stray-segment"}"#;
    let _timeouts = ["close", "fin_wait", "close_wait"]
        .map(|name| lab.n1.temporary_sysctl(&format!("netfilter/nf_conntrack_tcp_timeout_{name}"), &SHORT.to_string()));
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1]).target_port(PORT).node_port().create());
    let (client, server, port) = connect(lab, web.node_port(&lab.n1, V4));
    trickle(agent, (&client, &server), Duration::ZERO);
    transfer(&client, &server, 10);
    transfer(&server, &client, 10);
    // These cross the stack, and the programs must follow them too.
    thread::sleep(Duration::from_secs(2));
    for (mut from, mut to) in [(&client, &server), (&server, &client)] {
        from.write_all(&[0; 100]).unwrap();
        to.read_exact(&mut [0; 100]).unwrap();
        SockRef::from(to).set_tcp_quickack(true).unwrap();
    }
    let before = agent.metric(STRAYS);
    agent.kill();
    let strays = [(true, 1), (true, -50), (true, 1 << 18), (true, 1 << 30), (false, 1 << 18), (false, -(1 << 24))];
    for (host, end) in [(&lab.outside, &client), (&lab.a1, &server)] {
        let ([sent, received], to) = (sequence_numbers(end), end.peer_addr().unwrap());
        for (is_rst, offset) in strays.iter().chain(&strays) {
            host.injector(to.ip()).send(&packet::tcp(end.local_addr().unwrap(), to, &[], |tcp| {
                (tcp.sequence_number, tcp.acknowledgment_number) = (sent.wrapping_add_signed(*offset), received);
                (tcp.ack, tcp.rst, tcp.fin) = (true, *is_rst, !is_rst);
            }));
        }
    }
    thread::sleep(Duration::from_secs((SHORT + 1).into()));
    assert_eq!(entry(lab, port).1, "ESTABLISHED");
    agent.restart();
    // Each went twice each way. The two RSTs that were a little ahead went on as keepalives.
    assert_eq!(agent.metric(STRAYS) - before, 4.0 * (strays.len() - 2) as f64);
    transfer(&server, &client, 1);
    abort(client);
    assert_eq!({ server }.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    wait_eq("the connection that was reset", "CLOSE", || entry(lab, port).1);
}

fn a_real_fin_or_rst_gets_through_with_data_lost_or_in_flight(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1]).target_port(PORT).node_port().create());
    for round in 0..12 {
        let (client, server, port) = connect(lab, web.node_port(&lab.n1, V4));
        trickle(agent, (&client, &server), Duration::ZERO);
        let (is_rst, is_upload) = (round % 4 < 2, round % 2 == 0);
        let (mut from, mut to) = if is_upload { (client, server) } else { (server, client) };
        // Nobody repeats a RST, so it is not lost, nor an ACK that may have to draw one.
        let _noise =
            lab.router.firewall("filter hook forward priority 0", &["meta length > 200 numgen inc mod 23 < 2 drop"]);
        let received = thread::scope(|scope| {
            scope.spawn(move || {
                from.write_all(&vec![7; MEBIBYTE]).unwrap();
                if is_rst {
                    abort(from);
                }
            });
            io::copy(&mut to, &mut io::sink()).map_err(|error| error.kind())
        });
        assert_eq!(
            received,
            if is_rst { Err(ErrorKind::ConnectionReset) } else { Ok(MEBIBYTE as u64) },
            "round {round}"
        );
        drop(to);
        wait_until("the programs to see the end", || !pins::has_progress(&lab.n1, port));
    }
}

fn a_rst_after_lost_data_still_ends_the_connection(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1]).target_port(PORT).node_port().create());
    let (mut client, mut server, port) = connect(lab, web.node_port(&lab.n1, V4));
    trickle(agent, (&client, &server), Duration::ZERO);
    let _loss = lab.router.firewall("filter hook forward priority 0", &["tcp flags & psh == psh drop"]);
    // Until then, an ACK that is still on its way could draw the RST.
    thread::sleep(Duration::from_millis(300));
    client.write_all(&[7; 100]).unwrap();
    abort(client);
    assert_eq!(server.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    wait_eq("the connection that was reset", "CLOSE", || entry(lab, port).1);
}

fn a_connection_is_followed_no_longer_than_it_lasts(lab: &Lab) {
    // The agent then walks the table every second.
    let _timeout = lab.n1.temporary_sysctl("netfilter/nf_conntrack_tcp_timeout_unacknowledged", "12");
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1]).target_port(PORT).node_port().create());
    let [closed, reset, vanished] = [(); 3].map(|()| {
        let (client, server, port) = connect(lab, web.node_port(&lab.n1, V4));
        trickle(agent, (&client, &server), Duration::ZERO);
        (client, server, port)
    });
    let ports = [closed.2, reset.2, vanished.2];
    let followed = || ports.map(|port| pins::has_progress(&lab.n1, port));
    assert_eq!(followed(), [true; 3]);
    drop(closed);
    abort(reset.1);
    wait_eq("the connections that ended", [false, false, true], followed);
    lab.n1.run(&format!("conntrack -D -p tcp --orig-port-src {} 2>&1", vanished.2));
    wait_eq("the connection that conntrack forgot", [false; 3], followed);
}
