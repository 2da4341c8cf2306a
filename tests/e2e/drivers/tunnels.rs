//! Ways between nodes: IPIP, routes with `encap`, WireGuard, IPsec, and a VLAN on a bond.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    thread,
};

use shunt_lab::{
    packet::addressed_to,
    socket2::{Domain, Type},
    *,
};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(ipip_with_no_remote),
        scenario!(geneve_keyed_by_routes),
        scenario!(wireguard_chosen_by_a_mark),
        scenario!(ipsec_between_pod_networks),
        scenario!(a_vlan_on_a_bond_that_fails_over),
        scenario!(sctp_learns_a_smaller_mtu),
    ]
}

/// Runs `script` on n1 and n2, with `$own` and `$peer` set to their numbers. Routes to a /25 beat the lab's own.
fn between_nodes(lab: &Lab, script: &str, undo: &str) -> [Undo; 2] {
    [(&lab.n1, 2), (&lab.n2, 1)].map(|(node, peer)| {
        let numbers = format!("own={}; peer={peer}\n", node.number);
        node.temporarily(&(numbers.clone() + script), &(numbers + undo))
    })
}

fn attach_to(lab: &Lab, device: &str) {
    [&lab.n1, &lab.n2].iter().for_each(|node| attaches_to(lab.proxy(node), &[device]));
}

/// Asserts that a2 is served, and that no packet for it reaches its node's uplink bare.
fn assert_served_through_the_tunnel(lab: &Lab) {
    // Creating a Service has n3 call a2 too, so the count starts after.
    let web = lab.service(&[&lab.a2]).node_port().create();
    let bare = lab.n2.count("prerouting", &format!("iif eth0 {} meta secpath missing", addressed_to(lab.a2.ip(V4))));
    let clients = [&lab.client, &lab.vm, &lab.n1].map(|client| client.dial(web.cluster_ip(V4)));
    let node_ports = [&lab.n1, &lab.outside].map(|client| client.dial(web.node_port(&lab.n1, V4)));
    clients.into_iter().chain(node_ports).for_each(|path| assert_carries(path, &lab.a2));
    assert_eq!(bare.packets(), 0, "packets outside the tunnel");
    lab.forget_path_mtus();
}

fn assert_dsr_works(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().annotate("forwarding", "dsr").create();
    let dial = lab.outside.dial(web.node_port(&lab.n1, V4));
    dial.becomes("a2");
    dial.tcp().echo(1 << 18);
    assert_source_kept(dial);
}

fn ipip_with_no_remote(lab: &Lab) {
    let _tunnels = between_nodes(
        lab,
        "ip link add ipip0 up type ipip local 192.0.2.1$own; ip addr add 10.244.$own.100/32 dev ipip0
         ip route add 10.244.$peer.0/25 via 192.0.2.1$peer dev ipip0 onlink",
        "ip link del ipip0",
    );
    attach_to(lab, "ipip0");
    assert_served_through_the_tunnel(lab);
    assert_dsr_works(lab);
}

fn geneve_keyed_by_routes(lab: &Lab) {
    let _tunnels = between_nodes(
        lab,
        "ip link add gnv0 address 02:00:00:00:09:0$own mtu 1450 up type geneve external
         ip addr add 10.244.$own.100/32 dev gnv0; ip neigh add 10.244.$peer.100 lladdr 02:00:00:00:09:0$peer dev gnv0
         ip route add 10.244.$peer.0/25 encap ip id 1 dst 192.0.2.1$peer via 10.244.$peer.100 dev gnv0 onlink",
        "ip link del gnv0",
    );
    attach_to(lab, "gnv0");
    assert_served_through_the_tunnel(lab);
    // A client behind the tunnel, whose replies need the route too.
    let web = lab.service(&[&lab.a3]).node_port().create();
    lab.proxy(&lab.n2).remove();
    assert_carries(lab.a2.dial(([10, 244, 1, 100], web.node_port_number()).into()), &lab.a3);
    lab.proxy(&lab.n2).restart();
}

fn wireguard_chosen_by_a_mark(lab: &Lab) {
    let keys = lab_dir().display().to_string();
    lab.n1.run(&format!("umask 077; for node in 1 2; do wg genkey > {keys}/key$node; done"));
    let _tunnels = between_nodes(
        lab,
        &format!(
            "ip link add wg0 up type wireguard; ip addr add 10.244.$own.100/32 dev wg0
             echo 2 > /proc/sys/net/ipv4/conf/wg0/rp_filter
             wg set wg0 listen-port 51820 private-key {keys}/key$own \
                 peer $(wg pubkey < {keys}/key$peer) endpoint 192.0.2.1$peer:51820 allowed-ips 0.0.0.0/0
             ip route add default dev wg0 table 7; ip rule add fwmark 0x80/0x80 table 7"
        ),
        "ip link del wg0; ip rule del fwmark 0x80/0x80 table 7",
    );
    let _marks = [(&lab.n1, 2), (&lab.n2, 1)].map(|(node, peer)| {
        routes_by(lab.proxy(node), "stack");
        // As under kube-proxy, a rule that replaced the whole mark would cancel the masquerade.
        let into_the_tunnel = format!("ip daddr 10.244.{peer}.0/24 meta mark set meta mark | 0x80");
        let rules = [&into_the_tunnel, "udp dport 51820 meta mark set 0"];
        ["filter hook prerouting priority 0", "route hook output priority 0"].map(|hook| node.firewall(hook, &rules))
    });
    attach_to(lab, "wg0");
    assert_served_through_the_tunnel(lab);
    assert_dsr_works(lab);
}

/// As flannel's IPsec backend has it: between the pod ranges, and between each node and the other's pods.
fn ipsec_between_pod_networks(lab: &Lab) {
    let _policies = between_nodes(
        lab,
        "here=192.0.2.1$own; there=192.0.2.1$peer; key=0x0123456789abcdef0123456789abcdef01234567
         for ends in \"src $here dst $there\" \"src $there dst $here\"; do
             ip xfrm state add $ends proto esp spi 7 mode tunnel aead 'rfc4106(gcm(aes))' $key 128
         done
         protect() {
             ip xfrm policy add src $1 dst $2 dir out tmpl src $here dst $there proto esp mode tunnel
             for dir in in fwd; do
                 ip xfrm policy add src $2 dst $1 dir $dir tmpl src $there dst $here proto esp mode tunnel
             done
         }
         protect 10.244.$own.0/24 10.244.$peer.0/24; protect $here 10.244.$peer.0/24; protect 10.244.$own.0/24 $there",
        "ip xfrm policy flush; ip xfrm state flush",
    );
    [&lab.n1, &lab.n2].iter().for_each(|node| routes_by(lab.proxy(node), "stack"));
    assert_served_through_the_tunnel(lab);
    let dsr = lab.service(&[&lab.a2]).node_port().annotate("forwarding", "dsr").create();
    assert_masqueraded(lab.outside.dial(dsr.node_port(&lab.n1, V4)), &lab.n1);
}

fn a_vlan_on_a_bond_that_fails_over(lab: &Lab) {
    let _switch = lab.router.temporarily(
        "ip link add switch up type bridge; ip link add link switch name switch.7 up type vlan id 7
         ip addr add 172.16.7.1/24 dev switch.7
         for n in 1 2; do ip link add port$n master switch up type veth peer name eth$n netns n1; done",
        "ip link del port1; ip link del port2; ip link del switch",
    );
    let _bond = lab.n1.temporarily(
        "ip link add bond0 type bond mode active-backup miimon 100
         ip link set eth1 master bond0; ip link set eth2 master bond0; ip link set bond0 up
         ip link add link bond0 name bond0.7 up type vlan id 7; ip addr add 172.16.7.11/24 dev bond0.7",
        "ip link del bond0",
    );
    attaches_to(lab.proxy(&lab.n1), &["bond0.7"]);
    let open = |backend: &Host| {
        let port = lab.service(&[backend]).node_port().create().node_port_number();
        let dial = lab.router.dial(([172, 16, 7, 11], port).into());
        assert_carries(dial, backend);
        dial.tcp()
    };
    let streams = [&lab.a1, &lab.a2].map(open);
    lab.router.run("ip link set port1 down");
    wait_until("the failover", || lab.n1.run("ip -details link show bond0").contains("active_slave eth2"));
    streams.iter().for_each(|stream| stream.echo(1 << 16));
}

/// The sender has cut its queue into chunks for the first MTU, and lets IP fragment those.
fn sctp_learns_a_smaller_mtu(lab: &Lab) {
    const SIZE: usize = 1 << 20;
    let _narrow = narrow_hop(&lab.n1, &lab.a2);
    let service = lab.service(&[&lab.a2]).protocols(&["SCTP"]).node_port().create();
    // NAT cannot carry an association that has several addresses.
    let socket = |host: &Host, port| {
        let socket = host.socket(Domain::IPV4, Type::STREAM, libc::IPPROTO_SCTP);
        socket.bind(&SocketAddr::new(host.ip(V4), port).into()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        socket
    };
    let server = socket(&lab.a2, BACKEND_PORT);
    server.listen(4).unwrap();
    let sent: Vec<u8> = (0..SIZE).map(|_| fastrand::u8(..)).collect();
    let cluster_ip = service.cluster_ip(V4);
    for (host, to) in [(&lab.outside, service.node_port(&lab.n1, V4)), (&lab.vm, cluster_ip), (&lab.n1, cluster_ip)] {
        let (client, mut received) = (socket(host, 0), vec![0; SIZE]);
        client.connect(&to.into()).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| sent.chunks(1 << 16).for_each(|part| (&client).write_all(part).unwrap()));
            let read = server.accept().and_then(|(mut accepted, _)| accepted.read_exact(&mut received));
            read.unwrap_or_else(|error| panic!("from {}: {error}", host.name));
        });
        assert!(received == sent, "the bytes from {} differ", host.name);
    }
    lab.forget_path_mtus();
}
