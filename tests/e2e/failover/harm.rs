//! Whatever clients and a noisy network do, failover costs the users of healthy backends nothing.

use std::{
    collections::BTreeSet,
    io::Read,
    net::{Shutdown, SocketAddr},
    thread,
    time::Duration,
};

use shunt_lab::*;
use socket2::{Domain, Socket, Type};

use super::*;
use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        // The log names the cause of each probe. With flags of its own, it also inherits no other story's suspects.
        scenario!(a_healthy_cluster_sends_no_probe).flags("--log-level debug").also_direct(),
        scenario!(clients_that_are_denied_or_send_a_short_ttl_trouble_nobody_else).once(),
        scenario!(probes_that_a_policy_denies_prove_nothing).once(),
        scenario!(a_stall_moves_no_session).once(),
        scenario!(a_client_that_gives_up_is_not_refused).once(),
        scenario!(a_syn_with_data_reaches_one_backend).once().also_direct(),
        scenario!(slow_backends_and_lossy_clients_lose_no_connection).once().also_direct(),
        scenario!(a_removed_backend_that_refuses_probes_keeps_its_connections).once(),
    ]
}

fn set_option(socket: &Socket, option: i32, value: i32) {
    packet::set_option(socket, libc::SOL_TCP, option, &value.to_ne_bytes());
}

/// Eight outside clients, each with a session.
fn users<'a>(lab: &'a Lab, web: &Service) -> Vec<(Dial<'a>, String)> {
    let dial = |nth| lab.outside.dial(web.load_balancer(V4)).from(outside_address(lab, V4, nth));
    (1..=8).map(dial).map(|dial| (dial, dial.tcp().reply.backend)).collect()
}

#[track_caller]
fn assert_at_home(users: &[(Dial, String)]) {
    users.iter().for_each(|(dial, home)| assert_eq!(dial.tcp().reply.backend, *home));
}

fn a_healthy_cluster_sends_no_probe(lab: &Lab) {
    let pods: [&dyn Backend; 3] = [&lab.a1, &lab.a2, &lab.a3];
    let (snat, dsr) = (web(lab, &pods).create(), web(lab, &pods[1..]).annotate("forwarding", "dsr").create());
    let one_way = web(lab, &pods).protocols(&["UDP"]).target_port(9999).create();
    let _sinks =
        [&lab.a1, &lab.a2, &lab.a3].map(|pod| pod.firewall("filter hook input priority 0", &["udp dport 9999 drop"]));
    let encapsulated = lab.outside.dial(dsr.load_balancer(V4));
    wait_for_dsr(encapsulated);
    // A SYN that came too early for DSR has left its backend owing an answer.
    ["a2", "a3"].into_iter().for_each(|backend| encapsulated.becomes(backend));
    let before = probes_once_quiet(lab);
    for _ in 0..3 {
        every_path(lab, &snat).into_iter().for_each(|dial| dial.reaches(&["a1", "a2", "a3"]));
        encapsulated.reaches(&["a2", "a3"]);
        for _ in 0..12 {
            let flow = lab.client.dial(one_way.cluster_ip(V4)).connected_udp();
            flow.socket.send(b"a line for syslog").unwrap();
            // As HAProxy checks: the SYN-ACK gets a reset.
            let check = encapsulated.socket(Type::STREAM).unwrap();
            check.set_tcp_quickack(false).and_then(|()| check.set_linger(Some(Duration::ZERO))).unwrap();
            check.connect(&encapsulated.to.into()).unwrap();
        }
        thread::sleep(Duration::from_millis(600));
    }
    // A rollout. An agent that heard both steps at once would see a backend leave with no warning.
    let (dial, staying) = (lab.client.dial(snat.cluster_ip(V4)), [lab.a1.endpoint(), lab.a3.endpoint()]);
    snat.change(|web| web.endpoints(staying.into_iter().chain([lab.a2.endpoint().terminating(), lab.b2.endpoint()])));
    dial.becomes("b2");
    snat.set_backends(&[&lab.a1, &lab.b2, &lab.a3]);
    let (after, log) = (probes_once_quiet(lab), lab.proxy(&lab.n1).log());
    let causes = log.lines().filter(|line| line.contains("unresponsive") || line.contains("no warning"));
    assert_eq!(after, before, "{:#?}", Vec::from_iter(causes));
}

fn clients_that_are_denied_or_send_a_short_ttl_trouble_nobody_else(lab: &Lab) {
    let pods: [&dyn Backend; 3] = [&lab.a2, &lab.b2, &lab.a3];
    let (sticky, plain) = (web(lab, &pods).affinity(600).create(), web(lab, &pods).create());
    let (users, before, probed) = (users(lab, &sticky), ejections(lab), probes(lab));
    let denied = format!("ip saddr {{ {}, {} }}", lab.client.ip(V4), lab.vm.ip(V4));
    let _policy =
        [break_backend(&lab.a2, &format!("{denied} drop")), break_backend(&lab.b2, &format!("{denied} {RESET}"))];
    for _ in 0..3 {
        together(24, |nth| {
            let service = [&sticky, &plain][nth % 2];
            let dial =
                [&lab.client, &lab.vm, &lab.outside][nth % 3].dial(service.load_balancer(V4)).patience(ONE_TIMEOUT);
            let dial = if nth % 3 == 2 { dial } else { dial.host.dial(service.cluster_ip(V4)).patience(ONE_TIMEOUT) };
            let socket = dial.socket(Type::STREAM).unwrap();
            // It runs out at n1, or just beyond.
            socket.set_ttl_v4(if nth % 3 == 2 { 2 + nth as u32 / 12 } else { 64 }).unwrap();
            drop(dial.connect(socket));
        });
        assert_at_home(&users);
        let other = lab.a1.dial(plain.cluster_ip(V4));
        other.spreads("TCP", &["a2", "b2", "a3"], || other.try_tcp().map(|stream| stream.reply));
    }
    assert!(probes(lab) > probed, "nothing was suspected");
    assert_eq!(ejections(lab), before);
}

/// NetworkPolicy lets a node reach its own pods, and here lets only one pod reach the others.
fn probes_that_a_policy_denies_prove_nothing(lab: &Lab) {
    let pods = [lab.n2.pod("guarded2"), lab.n3.pod("guarded3")];
    let _policy = pods.each_ref().map(|pod| {
        pod.firewall(
            "filter hook input priority 0",
            &[&format!("ip saddr != {} meta l4proto tcp drop", lab.client.ip(V4))],
        )
    });
    let (web, before) = (web(lab, &[&lab.a1, &pods[0], &pods[1]]).create(), ejections(lab));
    for _ in 0..3 {
        together(12, |_| lab.vm.dial(web.cluster_ip(V4)).patience(ONE_TIMEOUT).try_tcp().is_ok());
    }
    assert_eq!(ejections(lab), before);
    lab.client.reaches(web.cluster_ip(V4), &["a1", "guarded2", "guarded3"]);
}

fn a_stall_moves_no_session(lab: &Lab) {
    let pods: [&dyn Backend; 2] = [&lab.a2, &lab.a3];
    let services =
        [web(lab, &pods).affinity(600).create(), web(lab, &pods).annotate("algorithm", "source-hash").create()];
    let users: Vec<_> = services.iter().flat_map(|web| users(lab, web)).collect();
    let stall = break_backend(if users[0].1 == "a2" { &lab.a2 } else { &lab.a3 }, "drop");
    thread::scope(|scope| {
        scope.spawn(|| together(3 * users.len(), |nth| assert_at_home(&users[nth / 3..][..1])));
        thread::sleep(Duration::from_millis(2500));
        drop(stall);
    });
    assert_at_home(&users);
}

fn a_client_that_gives_up_is_not_refused(lab: &Lab) {
    let (web, _silent) = (web(lab, &[&lab.a2]).create(), break_backend(&lab.a2, "drop"));
    let dial = lab.client.dial(web.cluster_ip(V4));
    for shuts_down in [false, true] {
        let socket = dial.socket(Type::STREAM).unwrap();
        socket.connect_timeout(&dial.to.into(), Duration::from_millis(10)).unwrap_err();
        if shuts_down {
            socket.shutdown(Shutdown::Both).unwrap();
        }
    }
    let seen = record(lab, &web, &lab.a2, V4);
    assert_eq!([&seen["newFlows"], &seen["refusals"], &seen["timeouts"], &seen["activeConnections"]], [2, 0, 0, 0]);
}

/// a3 gets requests, but its answers are lost until it has been ejected.
fn a_syn_with_data_reaches_one_backend(lab: &Lab) {
    const TCP_FASTOPEN_NO_COOKIE: i32 = 34;
    const PORT: u16 = 9100;
    let listeners = [&lab.a2, &lab.a3].map(|pod| {
        let setting = pod.temporary_sysctl("ipv4/tcp_fastopen", "3");
        let listener = pod.socket(Domain::IPV4, Type::STREAM.nonblocking(), 0);
        [(TCP_FASTOPEN_NO_COOKIE, 1), (libc::TCP_FASTOPEN, 64)]
            .into_iter()
            .for_each(|(key, value)| set_option(&listener, key, value));
        listener.set_reuse_address(true).unwrap();
        listener.bind(&SocketAddr::new(pod.ip(V4), PORT).into()).and_then(|()| listener.listen(64)).unwrap();
        (listener, setting)
    });
    let web = web(lab, &[&lab.a2, &lab.a3]).only(V4).protocols(&["TCP"]).target_port(PORT).create();
    let lost = lab.a3.firewall("filter hook output priority 0", &[&format!("tcp sport {PORT} drop")]);
    let (dial, before) = (lab.outside.dial(web.load_balancer(V4)), ejections(lab));
    thread::scope(|scope| {
        let clients = scope.spawn(|| {
            together(24, |nth| {
                let socket = dial.socket(Type::STREAM).unwrap();
                set_option(&socket, TCP_FASTOPEN_NO_COOKIE, 1);
                socket.send_to_with_flags(&[nth as u8], &dial.to.into(), libc::MSG_FASTOPEN).unwrap();
                socket
            })
        });
        wait_until("the ejection", || ejections(lab) > before);
        // Time for two more SYNs.
        thread::sleep(Duration::from_millis(2200));
        drop(lost);
        let _clients = clients.join().unwrap();
        let mut delivered = Vec::new();
        for (mut connection, _) in
            listeners.iter().flat_map(|(listener, _)| std::iter::from_fn(|| listener.accept().ok()))
        {
            let mut request = [0];
            connection.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
            delivered.extend(connection.read_exact(&mut request).map(|()| request[0]));
        }
        assert_eq!((delivered.len(), BTreeSet::from_iter(&delivered).len()), (24, 24), "{delivered:?}");
    });
}

fn slow_backends_and_lossy_clients_lose_no_connection(lab: &Lab) {
    let pods: [&dyn Backend; 2] = [&lab.a2, &lab.a3];
    let (snat, dsr) = (web(lab, &pods).create(), web(lab, &pods).annotate("forwarding", "dsr").create());
    let (dials, before) = ([&snat, &dsr].map(|web| lab.outside.dial(web.load_balancer(V4))), ejections(lab));
    wait_for_dsr(dials[1]);
    let first_of = |port| format!("meter first {{ tcp {port} limit rate 1/hour burst 1 packets }} drop");
    let connect = || together(32, |nth| dials[nth % 2].tcp().echo(100));
    // Each backend answers only the second SYN of a connection.
    let slow = [&lab.a2, &lab.a3].map(|pod| break_backend(pod, &first_of("sport")));
    connect();
    drop(slow);
    let _lossy = lab.outside.firewall("filter hook input priority 0", &[&first_of("dport")]);
    connect();
    assert_eq!(ejections(lab), before);
}

/// As when a pod's labels change, so that it leaves its Service and its NetworkPolicy at once.
fn a_removed_backend_that_refuses_probes_keeps_its_connections(lab: &Lab) {
    let (web, before) = (web(lab, &[&lab.b2]).create(), ejections(lab));
    let streams = [lab.client.dial(web.cluster_ip(V4)).tcp(), lab.outside.dial(web.load_balancer(V4)).tcp()];
    let _policy = lab
        .b2
        .firewall("filter hook input priority 0", &[&format!("tcp dport {{ 9, {BACKEND_PORT} }} tcp flags syn drop")]);
    web.set_backends(&[&lab.a3]);
    wait_until("the address to be taken for dead", || ejections(lab) > before);
    (0..3).for_each(|_| streams.iter().for_each(|stream| stream.echo(1 << 16)));
}
