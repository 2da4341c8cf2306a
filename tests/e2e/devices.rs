//! Devices and addresses that come and go, and other people's programs on them.

use std::net::SocketAddr;

use shunt_lab::*;

use crate::support::{foreign::ForeignProgram, *};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_new_pod_is_served),
        scenario!(a_pod_born_while_the_agent_is_down_is_served).shunt_only(),
        scenario!(a_new_address_gets_node_ports).once(),
        scenario!(only_listed_addresses_get_node_ports)
            .once()
            .config(json!({"nodePortAddresses": ["192.0.2.11/32", "fd00:99::/64"]})),
        scenario!(replies_leave_by_the_device_that_the_request_came_in_on).flags("--routing direct").shunt_only(),
        scenario!(a_packet_that_crosses_stacked_devices_is_translated_once).also_direct().once(),
        scenario!(clients_and_backends_may_be_behind_a_tunnel).also_direct(),
        scenario!(other_tc_programs_keep_running).once().shunt_only().also_in_the_vm(),
        scenario!(node_local_dns_keeps_its_address),
        scenario!(addresses_that_ipvs_left_behind_are_still_served).once(),
        scenario!(only_the_named_devices_are_touched).flags("--devices veth*").once().shunt_only(),
        scenario!(excluded_devices_are_not_touched).flags("--exclude-devices eth0").once().shunt_only(),
    ]
}

fn a_new_pod_is_served(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().create();
    for _ in 0..2 {
        let newcomer = lab.n1.vm("newcomer");
        web.set_backends(&[&lab.a1, &lab.a2]);
        FAMILIES.into_iter().for_each(|family| {
            wait_until("the pod's link", || newcomer.dial(lab.a2.address(family)).outcome().is_answered())
        });
        FAMILIES.into_iter().for_each(|family| newcomer.reaches(web.cluster_ip(family), &["a1", "a2"]));
        web.set_backends(&[&newcomer]);
        packet_paths(lab, &web).iter().for_each(|path| path.reaches(&["newcomer"]));
    }
}

fn a_pod_born_while_the_agent_is_down_is_served(lab: &Lab) {
    let services = [&lab.a1, &lab.a2, &lab.n1].map(|backend| (backend, lab.service(&[backend]).create()));
    lab.proxy(&lab.n1).kill();
    let newborn = lab.n1.pod("newborn");
    let mut resolvers = Vec::new();
    for (backend, service) in &services {
        for family in FAMILIES {
            let dial = newborn.dial(service.cluster_ip(family));
            dial.becomes(&*backend.name);
            let resolver = dial.connected_udp();
            assert_eq!(resolver.ask().backend, backend.name);
            resolvers.push(resolver);
        }
    }
    without_a_failure(resolvers.iter().map(UdpFlow::probe).collect(), || lab.proxy(&lab.n1).restart());
    services.iter().for_each(|(_, service)| service.set_backends(&[&lab.a3]));
    resolvers.iter().for_each(|resolver| resolver.moves_to("a3"));
}

/// Gives n1's uplink more addresses, and makes them reachable.
fn add_addresses(lab: &Lab, extra: Addresses) -> Undo {
    lab.route(&[extra], lab.n1.addresses);
    let script = |verb| {
        format!("ip addr {verb} {}/32 dev eth0; ip addr {verb} {}/128 dev eth0 preferred_lft 0", extra.v4, extra.v6)
    };
    lab.n1.temporarily(&script("add"), &script("del"))
}

fn a_new_address_gets_node_ports(lab: &Lab) {
    let port = lab.service(&[&lab.a2]).node_port().create().node_port_number();
    let extra = Addresses::new("172.16.99.1", "fd00:99::1");
    let added = add_addresses(lab, extra);
    // kube-proxy looks at the node's addresses only when it syncs.
    lab.settle();
    for client in [&lab.outside, &lab.client] {
        FAMILIES.into_iter().for_each(|family| client.dial((extra.of(family), port).into()).becomes("a2"));
    }
    drop(added);
    let gone = lab.outside.dial((extra.v4, port).into());
    wait_until("the address to lose its node ports", || !gone.outcome().is_answered());
}

fn only_listed_addresses_get_node_ports(lab: &Lab) {
    let extra = Addresses::new("172.16.99.1", "fd00:99::1");
    let _added = add_addresses(lab, extra);
    let web = lab.service(&[&lab.a2]).node_port().create();
    for client in [&lab.outside, &lab.client, &lab.n1] {
        let dial = |ip| client.dial(SocketAddr::new(ip, web.node_port_number()));
        dial(lab.n1.ip(V4)).becomes("a2");
        dial(extra.of(V6)).becomes("a2");
        dial(extra.of(V4)).is_refused();
        dial(lab.n1.ip(V6)).is_refused();
    }
}

fn replies_leave_by_the_device_that_the_request_came_in_on(lab: &Lab) {
    let (second, _link) = second_link(lab, "", "eth1");
    for backend in [&lab.a1, &lab.a2] {
        let port = lab.service(&[backend]).node_port().create().node_port_number();
        for family in FAMILIES {
            let dial = lab.outside.dial((second.of(family), port).into());
            dial.becomes(&*backend.name);
            let by_eth0 = lab.router.count_replies(&lab.n1, lab.outside.ip(family));
            dial.spreads("TCP", &[&backend.name], || dial.try_tcp().map(|stream| stream.reply));
            // IPv4 datagrams for a narrower pod network take the stack, which alone can fragment them.
            if family == V6 || lab.a1.run("ip link show eth0").contains("mtu 1500") {
                dial.spreads("UDP", &[&backend.name], || dial.udp().try_ask());
            }
            dial.tcp().echo(1 << 18);
            assert_eq!(by_eth0.packets(), 0, "replies from {} left by the default route", backend.name);
        }
    }
}

fn a_packet_that_crosses_stacked_devices_is_translated_once(lab: &Lab) {
    let bridge = "ip link add stacked up type bridge mcast_snooping 0; ip link set eth1 master stacked";
    for stack in [bridge, "ip link add stacked link eth1 up type macvlan"] {
        let (second, _link) = second_link(lab, stack, "stacked");
        let _stacked = lab.n1.temporarily("", "ip link del stacked");
        let web = lab.service(&[&lab.a1, &lab.a2, &lab.n1]).node_port().create();
        for family in FAMILIES {
            let dial = lab.router.dial((second.of(family), web.node_port_number()).into());
            wait_until("the new device to be served", || dial.outcome().is_answered());
            dial.reaches(&["a1", "a2", "n1"]);
            (0..6).for_each(|_| dial.tcp().echo(1 << 16));
        }
    }
}

fn clients_and_backends_may_be_behind_a_tunnel(lab: &Lab) {
    let near = Addresses::new("172.16.2.1", "fd00:16:2::1");
    let far = Host::new("far", near.plus(1), None);
    let _devices = tun::join([(&lab.n1, near), (&far, far.addresses)]);
    let far = far.serving();

    let backends = [&lab.a1, &lab.a2, &lab.n1];
    for (backend, web) in backends.map(|backend| (backend, lab.service(&[backend]).node_port().create())) {
        for family in FAMILIES {
            let dial = far.dial((near.of(family), web.node_port_number()).into());
            dial.becomes(&*backend.name);
            dial.tcp().echo(1 << 18);
            if keeps_fragment_sizes(lab, family) {
                dial.udp().gets_through(4000, &backend.name);
            }
        }
    }
    let behind = lab.service(&[&far]).load_balancer(&lab.n1).create();
    for path in every_path(lab, &behind) {
        path.tcp().echo(1 << 18);
        path.connected_udp().ask();
    }
}

fn other_tc_programs_keep_running(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).node_port().create();
    let served_by_vm = lab.service(&[&lab.vm]).create();
    let hooks =
        [("eth0", "ingress"), ("eth0", "egress"), (&*lab.vm.peer_device, "ingress"), (&*lab.vm.peer_device, "egress")];
    let programs = hooks.map(|(device, direction)| ForeignProgram::on_device(&lab.n1, device, direction));
    for _ in ["attached after shunt", "attached before this agent"] {
        for program in &programs {
            program.assert_sees(100, || (0..100).for_each(|_| drop(lab.vm.dial(lab.a2.address(V4)).udp().ask())));
        }
        // A CNI's policy on a pod's device must see each Service request, from the pod and to it.
        for (program, (client, service)) in programs[2..].iter().zip([(&lab.vm, &web), (&lab.a1, &served_by_vm)]) {
            let ask = || client.dial(service.cluster_ip(V6)).connected_udp().ask();
            program.assert_sees(100, || (0..100).for_each(|_| drop(ask())));
        }
        packet_paths(lab, &web).iter().for_each(|path| path.reaches(&["a1"]));
        lab.proxy(&lab.n1).remove();
        lab.proxy(&lab.n1).restart();
    }
}

/// Puts a Service's ClusterIPs on a new device of n1.
fn claim_cluster_ips(lab: &Lab, service: &Service, device: &str) -> Undo {
    let Addresses { v4, v6 } = service.draft().cluster_ips();
    let add = format!(
        "ip link add {device} up type bridge; ip addr add {v4}/32 dev {device}; ip addr add {v6}/128 dev {device} nodad"
    );
    lab.n1.temporarily(&add, &format!("ip link del {device}"))
}

fn node_local_dns_keeps_its_address(lab: &Lab) {
    let dns = lab.service(&[&lab.a2]).create();
    let (frontends, Addresses { v4, v6 }) = (FAMILIES.map(|family| dns.cluster_ip(family)), dns.draft().cluster_ips());
    let clients = || [&lab.client, &lab.vm, &lab.n1].into_iter().flat_map(|client| frontends.map(|to| client.dial(to)));
    {
        let _device = claim_cluster_ips(lab, &dns, "nodelocaldns");
        let rules = [("ip", v4.to_string()), ("ip6", v6.to_string())]
            .map(|(family, ip)| format!("{family} daddr {ip} notrack\n{family} saddr {ip} notrack"));
        let untrack = |hook| lab.n1.firewall(&format!("filter hook {hook} priority raw"), &[&rules[0], &rules[1]]);
        let _untracked = ["prerouting", "output"].map(untrack);
        let _cache = lab.n1.serve_at("cache", &frontends);
        clients().for_each(|dial| dial.becomes("cache"));
        clients().for_each(|dial| dial.reaches(&["cache"]));
        lab.a3.reaches(frontends[0], &["a2"]);
    }
    clients().for_each(|dial| dial.becomes("a2"));
}

fn addresses_that_ipvs_left_behind_are_still_served(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).create();
    let _device = claim_cluster_ips(lab, &web, "kube-ipvs0");
    // Once a later address has node ports, the agent has heard of these too.
    let later = Addresses::new("172.16.99.2", "fd00:99::2");
    let _added = add_addresses(lab, later);
    let port = lab.service(&[&lab.a3]).node_port().create().node_port_number();
    lab.outside.dial((later.v6, port).into()).becomes("a3");
    for client in [&lab.client, &lab.vm] {
        FAMILIES.into_iter().for_each(|family| client.reaches(web.cluster_ip(family), &["a2"]));
    }
}

fn only_the_named_devices_are_touched(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().create();
    lab.vm.reaches(web.cluster_ip(V4), &["a2"]);
    lab.outside.dial(web.node_port(&lab.n1, V4)).is_refused();
}

fn excluded_devices_are_not_touched(lab: &Lab) {
    only_the_named_devices_are_touched(lab);
}
