//! Large packets, odd packets, and the ICMP errors that they cause.

use std::{io::ErrorKind, net::UdpSocket};

use shunt_lab::{
    packet::{get_option, set_option},
    socket2::{SockRef, Type},
    *,
};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(bulk_transfers_arrive_intact).also_direct().also_offloaded(),
        scenario!(fragments_of_every_tail_size_arrive).also_direct().also_offloaded(),
        scenario!(the_backend_discovers_a_narrow_hop_near_the_client).also_direct().also_offloaded(),
        scenario!(the_client_discovers_a_narrow_hop_near_the_backend).also_direct().also_offloaded(),
        scenario!(the_client_discovers_a_narrow_hop_at_the_entry_node).also_direct().also_offloaded(),
        scenario!(the_node_discovers_a_narrow_hop_near_the_backend),
        scenario!(a_translated_socket_of_the_node_discovers_it_for_ipv6_too)
            .flags("--connected-udp socket")
            .shunt_only(),
        scenario!(the_client_hears_that_the_backends_port_is_closed).also_direct(),
        scenario!(a_refusal_is_sound_once_its_checksum_is_finished).once(),
        scenario!(the_backend_hears_that_the_clients_port_is_closed).also_direct(),
        scenario!(a_forwarded_packet_loses_a_hop).also_direct().once(),
        scenario!(ip_options_and_extension_headers_are_skipped).also_direct(),
    ]
}

const BULK: usize = 1 << 20;

fn bulk_transfers_arrive_intact(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2, &lab.n1, &lab.n2] {
        let web = lab.service(&[backend]).node_port().create();
        lab.forget_path_mtus();
        packet_paths(lab, &web).iter().for_each(|path| path.tcp().echo(BULK));
    }
}

/// The MTU that a connected socket's kernel believes in.
pub fn path_mtu(socket: &UdpSocket) -> usize {
    let (level, name) = Family::of(socket.local_addr().unwrap().ip())
        .pick((libc::SOL_IP, libc::IP_MTU), (libc::SOL_IPV6, libc::IPV6_MTU));
    u32::from_ne_bytes(get_option(socket, level, name)) as usize
}

/// Sends datagrams whose last fragment holds from 1 to 24 bytes: less than any header, and more.
#[track_caller]
pub fn exchange_every_tail(dial: Dial, backend: &str) {
    let flow = dial.connected_udp();
    flow.gets_through(9000, backend);
    let per_fragment = (path_mtu(&flow.socket) - Family::of(dial.to.ip()).pick(20, 48)) / 8 * 8;
    for tail in 1..=24 {
        flow.exchange(2 * per_fragment - 8 + tail).unwrap();
    }
    // A flow may also begin with fragments.
    dial.connected_udp().exchange(3 * per_fragment).unwrap();
}

fn fragments_of_every_tail_size_arrive(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2, &lab.n2, &lab.vm] {
        let dns = lab.service(&[backend]).node_port().create();
        let from_node = FAMILIES.map(|family| lab.n1.dial(dns.cluster_ip(family)));
        packet_paths(lab, &dns).into_iter().chain(from_node).for_each(|path| exchange_every_tail(path, &backend.name));
    }
}

/// Moves bulk TCP, then a datagram that needs fragments, each with no MTU known beforehand.
#[track_caller]
pub fn cross_a_narrow_hop(lab: &Lab, frontends: [std::net::SocketAddr; 2], backend: &str) {
    lab.forget_path_mtus();
    frontends.iter().for_each(|&frontend| lab.outside.dial(frontend).tcp().echo(BULK));
    lab.forget_path_mtus();
    for frontend in frontends.into_iter().filter(|frontend| keeps_fragment_sizes(lab, Family::of(frontend.ip()))) {
        lab.outside.dial(frontend).connected_udp().gets_through(1380, backend);
    }
    lab.forget_path_mtus();
}

fn through_n1(lab: &Lab, backend: &Host) {
    let web = lab.service(&[backend]).load_balancer(&lab.n1).create();
    cross_a_narrow_hop(lab, FAMILIES.map(|family| web.load_balancer(family)), &backend.name);
}

fn the_backend_discovers_a_narrow_hop_near_the_client(lab: &Lab) {
    let _narrow = narrow_hop(&lab.router, &lab.outside);
    through_n1(lab, &lab.a1);
    through_n1(lab, &lab.a2);
}

fn the_client_discovers_a_narrow_hop_near_the_backend(lab: &Lab) {
    let _narrow = narrow_hop(&lab.n2, &lab.a2);
    through_n1(lab, &lab.a2);
    let web = lab.service(&[&lab.a2]).create();
    for family in FAMILIES {
        lab.vm.dial(web.cluster_ip(family)).tcp().echo(BULK);
    }
    lab.forget_path_mtus();
}

fn discover_from_the_node(lab: &Lab, family: Family) {
    let _narrow = narrow_hop(&lab.n2, &lab.a2);
    let dns = lab.service(&[&lab.a2]).create();
    lab.n1.dial(dns.cluster_ip(family)).connected_udp().gets_through(1380, "a2");
    lab.forget_path_mtus();
}

/// Netfilter joins the node's IPv6 fragments to translate them, and then goes by the backend's MTU, not the Service's.
fn the_node_discovers_a_narrow_hop_near_the_backend(lab: &Lab) {
    discover_from_the_node(lab, V4);
}

fn a_translated_socket_of_the_node_discovers_it_for_ipv6_too(lab: &Lab) {
    discover_from_the_node(lab, V6);
}

fn the_client_discovers_a_narrow_hop_at_the_entry_node(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2] {
        let _narrow = narrow_hop(&lab.n1, backend);
        through_n1(lab, backend);
    }
}

fn the_client_hears_that_the_backends_port_is_closed(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2, &lab.n1, &lab.n2] {
        let dead = lab.service(&[backend]).target_port(9).load_balancer(&lab.n1).create();
        for path in every_path(lab, &dead) {
            assert_eq!(
                Outcome::of(path.connected_udp().try_ask()),
                Outcome::Refused,
                "UDP from {path} on {}",
                backend.name
            );
            path.is_refused();
        }
    }
}

/// The VM leaves its checksum to the device, and the error that quotes it is sent by one that really computes it.
fn a_refusal_is_sound_once_its_checksum_is_finished(lab: &Lab) {
    let offload = |state| format!("ethtool -K {} tx {state}", lab.vm.peer_device);
    let _finishing = lab.n1.temporarily(&offload("off"), &offload("on"));
    let empty = lab.service(&[]).create();
    for dial in FAMILIES.map(|family| lab.vm.dial(empty.cluster_ip(family))) {
        assert_eq!(Outcome::of(dial.connected_udp().try_ask()), Outcome::Refused, "{dial}");
    }
}

/// The client asks and leaves. The backend's late answer must earn it an ICMP error.
#[track_caller]
pub fn assert_backend_hears_of_a_closed_port(dial: Dial, backend: &Host, port: u16) {
    let address = (backend.ip(Family::of(dial.to.ip())), port).into();
    let server: UdpSocket = backend.dial(address).from(address).socket(Type::DGRAM).unwrap().into();
    dial.connected_udp().socket.send(b"question").unwrap();
    server.connect(server.recv_from(&mut [0; 16]).unwrap().1).unwrap();
    server.send(b"answer").unwrap();
    assert_eq!(server.recv(&mut [0; 16]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionRefused), "{dial}");
}

fn the_backend_hears_that_the_clients_port_is_closed(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2] {
        let dns = lab.service(&[backend]).target_port(5353).load_balancer(&lab.n1).create();
        every_path(lab, &dns).into_iter().for_each(|path| assert_backend_hears_of_a_closed_port(path, backend, 5353));
    }
}

fn a_forwarded_packet_loses_a_hop(lab: &Lab) {
    let dns = lab.service(&[&lab.a2]).node_port().create();
    for family in FAMILIES {
        let with_hops = |hops| {
            let flow = lab.outside.dial(dns.node_port(&lab.n1, family)).udp();
            let socket = SockRef::from(&flow.socket);
            if family == V4 { socket.set_ttl_v4(hops) } else { socket.set_unicast_hops_v6(hops) }.unwrap();
            flow
        };
        // The router, n1 and n2 each take one.
        assert_eq!(with_hops(4).ask().backend, "a2");
        assert_eq!(with_hops(3).outcome(UdpFlow::SMALLEST), Outcome::Dropped);
    }
}

fn ip_options_and_extension_headers_are_skipped(lab: &Lab) {
    const NO_OPERATIONS: [u8; 12] = [1; 12];
    const PADDING: [u8; 8] = [0, 0, 1, 4, 0, 0, 0, 0];
    let decorate = |socket: SockRef, family| match family {
        V4 => set_option(&*socket, libc::SOL_IP, libc::IP_OPTIONS, &NO_OPERATIONS),
        V6 => [libc::IPV6_HOPOPTS, libc::IPV6_DSTOPTS]
            .into_iter()
            .for_each(|header| set_option(&*socket, libc::SOL_IPV6, header, &PADDING)),
    };
    for backend in [&lab.a1, &lab.a2] {
        let web = lab.service(&[backend]).node_port().create();
        for path in packet_paths(lab, &web) {
            let (socket, flow) = (path.socket(Type::STREAM).unwrap(), path.udp());
            decorate((&socket).into(), Family::of(path.to.ip()));
            decorate((&flow.socket).into(), Family::of(path.to.ip()));
            path.connect(socket).unwrap().echo(20_000);
            flow.ask();
            flow.gets_through(4000, &backend.name);
        }
    }
}
