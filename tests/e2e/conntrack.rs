//! Flow state, the kernel's and shunt's own: what it must remember, forget and keep apart.

use std::{
    collections::BTreeSet,
    io::Read,
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use shunt_lab::{
    packet::{get_option, set_option},
    *,
};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_reused_port_reaches_a_live_backend_at_its_first_syn).also_direct(),
        scenario!(udp_flows_leave_a_backend_that_stops_serving).also_direct(),
        scenario!(udp_flows_start_when_an_empty_service_gets_a_backend).once(),
        scenario!(udp_flows_end_with_their_service).also_direct().once().shunt_only(),
        scenario!(a_segment_out_of_the_window_resets_nothing).flags("--routing direct").shunt_only(),
        scenario!(a_pod_cannot_take_over_an_outside_clients_flow).flags("--routing direct").once().shunt_only(),
        scenario!(flows_that_collide_after_dnat_are_kept_apart).also_direct(),
        scenario!(few_ports_serve_many_connections_to_one_backend).flags("--socket-lb off"),
        scenario!(masquerade_gives_way_to_connections_that_only_the_backend_remembers)
            .flags("--routing direct")
            .shunt_only(),
        scenario!(a_port_that_is_given_up_leaves_no_handshake_on_the_backends_node)
            .flags("--routing direct")
            .once()
            .shunt_only(),
        scenario!(a_newcomer_does_not_take_a_masqueraded_flows_port).also_direct(),
        scenario!(masquerade_does_not_take_an_older_flows_port).also_direct().once(),
        scenario!(masquerade_avoids_the_node_port_range).flags("--routing direct").once().shunt_only(),
        scenario!(masquerade_avoids_the_ports_of_tunnels).once().shunt_only().also_in_the_long_vm_run(),
        scenario!(a_flood_costs_no_established_flow).also_direct().flags("--max-new-flows 512").once(),
        scenario!(running_out_of_ports_is_counted_and_harms_no_old_flow)
            .flags("--routing direct")
            .flags("--max-new-flows 400000")
            .once()
            .shunt_only(),
        scenario!(a_backend_that_closes_first_never_sees_a_port_that_it_still_holds)
            .flags("--routing direct")
            .shunt_only()
            .once(),
        scenario!(fragments_may_come_in_any_order).also_direct().also_in_the_long_vm_run(),
        scenario!(a_full_table_evicts_no_connection)
            .flags("--routing direct")
            .flags("--max-tcp-flows 16")
            .once()
            .shunt_only(),
    ]
}

fn source(dial: Dial, port: u16) -> SocketAddr {
    SocketAddr::new(dial.host.ip(Family::of(dial.to.ip())), port)
}

fn a_reused_port_reaches_a_live_backend_at_its_first_syn(lab: &Lab) {
    let web = lab.service(&[]).node_port().create();
    let paths: Vec<_> = packet_paths(lab, &web).into_iter().map(|path| path.from(source(path, fresh_port()))).collect();
    for (turn, backend) in [&lab.a2, &lab.a1, &lab.a3, &lab.n2, &lab.a2].into_iter().enumerate() {
        web.set_backends(&[backend]);
        for path in &paths {
            // The client's own kernel may hold the port a moment longer, and then nothing is sent.
            let stream = wait_for("the port to be free", || match path.try_tcp() {
                Err(error) if error.kind() == std::io::ErrorKind::AddrNotAvailable => Err(error),
                other => Ok(other.unwrap()),
            });
            assert_eq!((&stream.reply.backend, stream.retransmissions()), (&backend.name, 0), "{path}, turn {turn}");
            if turn % 2 == 0 { stream.abort() } else { stream.close() }
        }
    }
}

fn udp_flows_leave_a_backend_that_stops_serving(lab: &Lab) {
    let _other_port = lab.a3.serve_as("a3:9090", 9090);
    let dns = lab.service(&[&lab.a2]).load_balancer(&lab.n1).create();
    let flows: Vec<_> = every_path(lab, &dns).into_iter().flat_map(|path| [path.udp(), path.connected_udp()]).collect();
    without_a_failure(flows.iter().map(UdpFlow::probe).collect(), || {
        dns.set_backends(&[&lab.a2.endpoint().terminating(), &lab.a1]);
    });
    dns.set_backends(&[&lab.a2.endpoint().unready(), &lab.a1]);
    flows.iter().for_each(|flow| flow.moves_to("a1"));
    dns.set_backends(&[&lab.a3]);
    flows.iter().for_each(|flow| flow.moves_to("a3"));
    dns.change(|dns| dns.target_port(9090));
    flows.iter().for_each(|flow| flow.moves_to("a3:9090"));
}

fn udp_flows_start_when_an_empty_service_gets_a_backend(lab: &Lab) {
    // The first datagrams leave before the Service exists, and the kernel remembers them untranslated.
    let draft = lab.service(&[&lab.a2.endpoint().unready()]).load_balancer(&lab.n1);
    let dns = draft.proxy_name(Some("nobody")).create();
    let paths = every_path(lab, &dns);
    let flows: Vec<_> = paths.iter().map(|path| path.udp()).collect();
    let send_all = || flows.iter().zip(&paths).for_each(|(flow, path)| drop(flow.socket.send_to(b"anyone?", path.to)));
    send_all();
    dns.change(|dns| dns.proxy_name(None));
    send_all();
    dns.set_backends(&[&lab.a2]);
    flows.iter().for_each(|flow| flow.moves_to("a2"));
}

fn udp_flows_end_with_their_service(lab: &Lab) {
    for end in [|dns: &Service| dns.submit(|dns| dns.backends(&[])), |dns: &Service| dns.delete()] {
        let dns = lab.service(&[&lab.a2]).node_port().create();
        let flows = [lab.client.dial(dns.cluster_ip(V4)), lab.outside.dial(dns.node_port(&lab.n1, V6))]
            .map(Dial::connected_udp);
        flows.iter().for_each(|flow| (0..3).for_each(|_| drop(flow.ask())));
        end(&dns);
        for flow in &flows {
            wait_until("the flow to stop", || !flow.outcome(UdpFlow::SMALLEST).is_answered());
        }
    }
}

/// The next sequence numbers that a connection will send and receive.
pub fn sequence_numbers(socket: &TcpStream) -> [u32; 2] {
    const SEND_QUEUE: i32 = 2;
    const RECEIVE_QUEUE: i32 = 1;
    const OFF_WITHOUT_A_PROBE: i32 = -1;
    let set = |option, value: i32| set_option(socket, libc::SOL_TCP, option, &value.to_ne_bytes());
    set(libc::TCP_REPAIR, 1);
    let numbers = [SEND_QUEUE, RECEIVE_QUEUE].map(|queue| {
        set(libc::TCP_REPAIR_QUEUE, queue);
        u32::from_ne_bytes(get_option(socket, libc::SOL_TCP, libc::TCP_QUEUE_SEQ))
    });
    set(libc::TCP_REPAIR, OFF_WITHOUT_A_PROBE);
    numbers
}

fn a_segment_out_of_the_window_resets_nothing(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2] {
        let web = lab.service(&[backend]).node_port().create();
        for path in packet_paths(lab, &web) {
            let stream = path.tcp();
            for (reset, payload) in [(false, &b"stray"[..]), (true, &[])] {
                let [sent, received] = sequence_numbers(&stream.socket);
                let forward = (path.host, stream.socket.local_addr().unwrap(), path.to, sent, received);
                let back = (backend, backend.address(Family::of(path.to.ip())), stream.reply.client, received, sent);
                for (sender, from, to, next, acknowledged) in [forward, back] {
                    sender.injector(to.ip()).send(&packet::tcp(from, to, payload, |tcp| {
                        (tcp.sequence_number, tcp.acknowledgment_number) = (next.wrapping_add(1 << 30), acknowledged);
                        (tcp.ack, tcp.rst) = (true, reset);
                    }));
                }
                stream.echo(100);
            }
        }
    }
}

fn a_pod_cannot_take_over_an_outside_clients_flow(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).create();
    for frontend in FAMILIES.map(|family| web.load_balancer(family)) {
        let stream = lab.outside.dial(frontend).tcp();
        let ([sent, received], client) = (sequence_numbers(&stream.socket), stream.socket.local_addr().unwrap());
        let delivered = lab.a2.count("input", "meta length > 1000");
        lab.vm.injector(frontend.ip()).send(&packet::tcp(client, frontend, &[0; 1000], |tcp| {
            (tcp.sequence_number, tcp.acknowledgment_number, tcp.ack) = (sent, received, true);
        }));
        stream.echo(100);
        assert_eq!(delivered.packets(), 0);
    }
}

/// Opens these flows in order, and asserts that all work side by side.
#[track_caller]
fn assert_kept_apart(dials: &[Dial]) {
    let flows: Vec<_> =
        dials.iter().map(|dial| (dial.tcp(), dial.connected_udp())).inspect(|(_, udp)| drop(udp.ask())).collect();
    for (stream, udp) in flows.iter().chain(&flows) {
        stream.echo(100);
        udp.ask();
    }
}

fn flows_that_collide_after_dnat_are_kept_apart(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2] {
        let [first, second] =
            [(); 2].map(|()| lab.service(&[backend]).load_balancer(&lab.n1).external_local().create());
        for family in FAMILIES {
            let one_port = |client: &Host, targets: [SocketAddr; 3]| {
                let from = (client.ip(family), fresh_port());
                assert_kept_apart(&targets.map(|to| client.dial(to).from(from)));
            };
            let (one, other, direct) = (first.cluster_ip(family), second.cluster_ip(family), backend.address(family));
            one_port(&lab.vm, [one, other, direct]);
            one_port(&lab.vm, [direct, one, other]);
            if backend.node_name == lab.n1.node_name {
                one_port(
                    &lab.outside,
                    [first.load_balancer(family), first.node_port(&lab.n1, family), second.external_ip(family)],
                );
            }
        }
    }
}

fn few_ports_serve_many_connections_to_one_backend(lab: &Lab) {
    let mut random = fastrand::Rng::with_seed(setting("LAB_SEED", 1));
    for client in [&lab.client, &lab.n1] {
        let _narrow = client.temporary_sysctl("ipv4/ip_local_port_range", "40000 40399");
        for backend in [&lab.a1, &lab.a2, &lab.n1, &lab.n3] {
            let web = lab.service(&[backend]).load_balancer(&lab.n3).create();
            let targets = [web.cluster_ip(V4), web.load_balancer(V4), web.node_port(&lab.n1, V4), backend.address(V4)];
            for _ in 0..400 {
                let stream = client.dial(targets[random.usize(..targets.len())]).tcp();
                match random.u8(..3) {
                    0 => stream.abort(),
                    1 => stream.close(),
                    _ => drop(stream),
                }
            }
        }
    }
}

fn masquerade_gives_way_to_connections_that_only_the_backend_remembers(lab: &Lab) {
    const BATCH: usize = 400;
    let backends = [&lab.a1, &lab.a2, &lab.n3];
    let _servers = backends.map(|backend| backend.serve(9091));
    let services = backends.map(|backend| lab.service(&[backend]).target_port(9091).load_balancer(&lab.n1).create());
    let (agent, paths) = (lab.proxy(&lab.n1), services.each_ref().map(|web| lab.outside.dial(web.load_balancer(V4))));
    let open = |path: Dial| Vec::from_iter((0..BATCH).map(|_| path.tcp()));
    let _orphans = paths.map(open);
    agent.remove();
    agent.restart();
    let contested = || agent.metric(r#"shunt_drops_total{reason="port-contested"}"#);
    for path in paths {
        // The old ports and the new ones each go by a fixed stride, so only a whole lap is sure to meet a taken one.
        let before = contested();
        let has_met_one = (0..usize::from(u16::MAX) / BATCH).any(|_| {
            let streams = open(path);
            streams.iter().for_each(|stream| stream.echo(100));
            streams.into_iter().for_each(Stream::abort);
            contested() > before
        });
        assert!(has_met_one, "{path}");
    }
}

/// Conntrack would judge the port's next connection by that handshake's numbers, and the CNI drop it as invalid.
fn a_port_that_is_given_up_leaves_no_handshake_on_the_backends_node(lab: &Lab) {
    let (agent, port) = (lab.proxy(&lab.n1), 9097);
    let web = lab.service(&[&lab.a2]).target_port(port).load_balancer(&lab.n1).create();
    let to = web.load_balancer(V4);
    let listener = lab.a2.enter(|| TcpListener::bind((lab.a2.ip(V4), port)).unwrap());
    // The backend closes first, so it keeps each port in TIME_WAIT.
    let call = || {
        let client = lab.outside.dial(to).socket(socket2::Type::STREAM).unwrap();
        client.connect(&to.into()).unwrap();
        drop(listener.accept().unwrap());
        assert_eq!((&client).read(&mut [0]).unwrap(), 0);
    };
    (0..2000).for_each(|_| call());
    agent.remove();
    agent.restart();
    let has_met_some = (0..u16::MAX / 100).any(|_| {
        (0..100).for_each(|_| call());
        agent.metric(r#"shunt_drops_total{reason="port-contested"}"#) >= 10.0
    });
    assert!(has_met_some);
    assert_eq!(lab.n2.run(&format!("conntrack -L -p tcp --dport {port} --state SYN_SENT 2> /dev/null")), "");
}

fn a_newcomer_does_not_take_a_masqueraded_flows_port(lab: &Lab) {
    // Traffic to a hostNetwork backend leaves the pod network, so the CNI masquerades it to the same address.
    let web = lab.service(&[&lab.n2]).node_port().create();
    for family in FAMILIES {
        for newcomer in [&lab.n1, &lab.client] {
            let from_outside = lab.outside.dial(web.node_port(&lab.n1, family));
            let direct =
                |taken: Reply| newcomer.dial(lab.n2.address(family)).from((newcomer.ip(family), taken.client.port()));

            let old = from_outside.tcp();
            let new = direct(old.reply.clone()).tcp();
            [&old, &new, &old].iter().for_each(|stream| stream.echo(100));

            let old = from_outside.udp();
            let new = direct(old.ask()).udp();
            [&new, &old, &new, &old].iter().for_each(|flow| drop(flow.ask()));
        }
    }
}

fn masquerade_does_not_take_an_older_flows_port(lab: &Lab) {
    let dns = lab.service(&[&lab.n2]).node_port().create();
    for family in FAMILIES {
        // So many on each side that ports picked blindly would collide dozens of times.
        let ports = (1100..65_000).step_by(50).filter(|port| !(30_000..32_768).contains(port));
        let owners = [&lab.n1, &lab.client].into_iter().cycle();
        let direct =
            |(port, owner): (u16, &Host)| owner.dial(lab.n2.address(family)).from((owner.ip(family), port)).udp();
        let old: Vec<_> = ports.clone().zip(owners).map(direct).collect();
        old.iter().for_each(|flow| drop(flow.ask()));

        let from_outside = lab.outside.dial(dns.node_port(&lab.n1, family));
        let new: Vec<_> = ports.map(|port| from_outside.from(source(from_outside, port)).udp()).collect();
        new.iter().chain(&old).chain(&new).for_each(|flow| drop(flow.ask()));
    }
}

fn masquerade_avoids_the_node_port_range(lab: &Lab) {
    let dial = lab.outside.dial(lab.service(&[&lab.a2]).node_port().create().node_port(&lab.n1, V4));
    for own_port in 30_000..30_300 {
        let port = dial.from(source(dial, own_port)).udp().ask().client.port();
        assert!(!(30_000..32_768).contains(&port), "a flow was given the port {port}");
    }
}

/// Calico and Cilium keep conntrack off UDP to theirs. About 35 of each family's flows would draw a port that low.
fn masquerade_avoids_the_ports_of_tunnels(lab: &Lab) {
    let dns = lab.service(&[&lab.a2]).node_port().create();
    for family in FAMILIES {
        let dial = lab.outside.dial(dns.node_port(&lab.n1, family));
        let seen_as = |own_port| dial.from(source(dial, own_port)).udp().ask().client.port();
        let lowest = (1024..1324).map(seen_as).min().unwrap();
        assert!(lowest > 8472, "a flow was given the port {lowest}");
        assert!(seen_as(1023) < 1024, "a privileged port must stay one");
    }
}

/// Starts this many TCP or UDP flows to a frontend, from addresses that never answer.
fn flood(lab: &Lab, frontend: SocketAddr, tcp: bool, flows: u32) {
    let injector = lab.outside.injector(frontend.ip());
    for flow in 0..flows {
        let ip = Addresses::new("203.0.113.1", "2001:db8:f::1").plus(flow % 200).of(Family::of(frontend.ip()));
        let from = SocketAddr::new(ip, 1024 + (flow / 200) as u16);
        injector.send(&if tcp {
            packet::tcp(from, frontend, &[], |tcp| tcp.syn = true)
        } else {
            packet::udp(from, frontend, b"x")
        });
    }
}

/// A Service whose backends take the flood in silence, and keep answering the flows that they know.
fn deaf_to_floods(lab: &Lab) -> [Undo; 2] {
    let rules = ["tcp flags syn drop", "udp length 9 drop"];
    [&lab.a2, &lab.a3].map(|pod| pod.firewall("filter hook input priority raw", &rules))
}

fn a_flood_costs_no_established_flow(lab: &Lab) {
    let web = lab.service(&[&lab.a2, &lab.a3]).node_port().create();
    let paths = packet_paths(lab, &web);
    let [busy, idle] = [(); 2].map(|()| Flows::open(&paths));
    let mut idle_probes = idle.probes();
    let mut use_idle_flows = || idle_probes.iter_mut().for_each(|probe| probe().unwrap());
    use_idle_flows();
    let deaf = deaf_to_floods(lab);
    without_a_failure(busy.probes(), || {
        for (family, tcp) in [(V4, true), (V4, false), (V6, true), (V6, false)] {
            flood(lab, web.node_port(&lab.n1, family), tcp, 4000);
        }
    });
    use_idle_flows();
    drop(deaf);
    paths.iter().for_each(|path| path.reaches(&["a2", "a3"]));
}

fn running_out_of_ports_is_counted_and_harms_no_old_flow(lab: &Lab) {
    let (agent, failures) = (lab.proxy(&lab.n1), "shunt_snat_failures_total");
    let [dns, other] = [&lab.a2, &lab.a3].map(|pod| lab.service(&[pod]).node_port().create());
    let frontend = dns.node_port(&lab.n1, V4);
    let old = Flows::open(&[lab.outside.dial(frontend); 20]);
    let _deaf = deaf_to_floods(lab);
    // The backend's node would otherwise track the flood, in a table that the whole machine shares.
    let _untracked = lab.n2.firewall("filter hook prerouting priority raw", &["udp length 9 drop"]);
    without_a_failure(old.probes(), || {
        flood(lab, frontend, false, 10_000);
        assert_eq!(agent.metric(failures), 0.0, "one backend should have tens of thousands of ports");
        flood(lab, frontend, false, 70_000);
    });
    assert!(agent.metric(failures) > 0.0);
    assert_eq!(lab.outside.dial(other.node_port(&lab.n1, V4)).udp().ask().backend, "a3");
}

fn a_backend_that_closes_first_never_sees_a_port_that_it_still_holds(lab: &Lab) {
    let listener = lab.a2.enter(|| TcpListener::bind((lab.a2.ip(V4), 9092)).unwrap());
    let web = lab.service(&[&lab.a2]).target_port(9092).node_port().create();
    let mut ports = BTreeSet::new();
    // Ports that were drawn blindly would collide some hundreds of times.
    for index in 0..5000 {
        let dial = lab.outside.dial(web.node_port(&lab.n1, V4)).from(outside_address(lab, V4, index % 16));
        let mut client = dial.socket(socket2::Type::STREAM).unwrap();
        client.connect(&dial.to.into()).unwrap();
        let (accepted, source) = listener.accept().unwrap();
        assert!(ports.insert(source.port()), "connection {index} got the port {} again", source.port());
        drop(accepted);
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    }
}

fn fragments_may_come_in_any_order(lab: &Lab) {
    for (backend, family) in [&lab.a1, &lab.a2].into_iter().flat_map(|pod| FAMILIES.map(|family| (pod, family))) {
        let server = backend.enter(|| UdpSocket::bind((backend.ip(family), 9093)).unwrap());
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        let to = lab.service(&[backend]).target_port(9093).node_port().create().node_port(&lab.n1, family);
        let injector = lab.outside.injector(to.ip());
        // The same ids come again for each backend, and must not find what is left of the last datagrams.
        thread::sleep(Duration::from_millis(100));
        for (id, order) in (1..).zip([[2, 1, 0], [1, 0, 2], [0, 2, 1]]) {
            // Two clients use one id at once.
            let sent = [0, 1].map(|client| vec![client; 2500]);
            let pieces = [0, 1].map(|client| {
                let from = SocketAddr::new(outside_address(lab, family, client).ip(), fresh_port());
                packet::fragments(&packet::udp(from, to, &sent[client as usize]), id, 1000)
            });
            order.iter().for_each(|&nth| pieces.iter().for_each(|client| injector.send(&client[nth])));
            let mut received = [(); 2].map(|()| {
                let mut buffer = vec![0; 3000];
                let length = server.recv(&mut buffer).unwrap_or_else(|error| panic!("{to}, {order:?}: {error}"));
                buffer[..length].to_vec()
            });
            received.sort();
            assert!(received == sent, "{to}, {order:?}: the datagrams were mixed up");
        }
    }
}

fn a_full_table_evicts_no_connection(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().create();
    let dial = lab.outside.dial(web.node_port(&lab.n1, V4));
    let old: Vec<_> = (0..8).map(|_| dial.tcp()).collect();
    let hurried = dial.patience(Duration::from_millis(100));
    let surplus: Vec<_> = (0..20).filter_map(|_| hurried.try_tcp().ok()).collect();
    assert!(surplus.len() <= 8, "{} more connections fitted", surplus.len());
    assert!(lab.proxy(&lab.n1).metric(r#"shunt_drops_total{reason="table-full"}"#) > 0.0);
    old.iter().for_each(|stream| stream.echo(100));
    let dns = dial.udp();
    (0..3).for_each(|_| drop(dns.ask()));
}
