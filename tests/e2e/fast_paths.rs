//! `--routing direct` and `--xdp`: they skip work, and must notice every change that the work would have.

use std::{env, net::SocketAddr};

use shunt_lab::*;

use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(busy_flows_follow_a_new_route_neighbour_and_mtu).flags("--routing direct").once(),
        scenario!(direct_routing_skips_the_stack_for_outside_clients_only).flags("--routing direct").also_offloaded(),
        scenario!(xdp_forwards_on_a_veth).bare(),
        scenario!(xdp_forwards_on_virtio_net).bare().once().only_in_the_vm(),
        scenario!(xdp_displaces_nothing_and_says_where_it_cannot_run).bare().once(),
    ];
    all.map(Scenario::shunt_only).into()
}

/// Waits until the agent has heard of the last change to the node's network.
fn after_noticing(node: &Node, change: impl FnOnce()) {
    let generation = || pins::entries(node, "control").into_values().nth(6);
    let before = generation();
    change();
    wait_until("the agent to notice", || generation() != before);
}

fn busy_flows_follow_a_new_route_neighbour_and_mtu(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().create();
    for family in FAMILIES {
        let dial = lab.outside.dial(web.node_port(&lab.n1, family));
        let (flow, pod, n2, n3) = (dial.udp(), lab.a2.ip(family), lab.n2.ip(family), lab.n3.ip(family));
        let by_n3 = lab.n3.count("prerouting", &format!("{} meta l4proto udp", packet::addressed_to(pod)));
        let n3_mac = lab.n3.try_run("ip -j link show eth0").json()[0]["address"].as_str().unwrap().to_owned();
        // n3 sees one direction only.
        lab.n3.sysctl(&["ipv4/conf/all/rp_filter=0", "ipv4/conf/eth0/send_redirects=0"]);
        let _restore = lab.n3.temporarily("", "echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter");
        let changes = [
            (format!("ip route add {pod} via {n3}"), format!("ip route del {pod}")),
            (format!("ip neigh replace {n2} dev eth0 lladdr {n3_mac}"), format!("ip neigh del {n2} dev eth0")),
        ];
        for (change, undo) in changes {
            let packets_by_n3 = || {
                let before = by_n3.packets();
                (0..5).for_each(|_| drop(flow.ask()));
                by_n3.packets() - before
            };
            assert_eq!(packets_by_n3(), 0);
            after_noticing(&lab.n1, || drop(lab.n1.run(&change)));
            assert_eq!(packets_by_n3(), 5, "{change}");
            after_noticing(&lab.n1, || drop(lab.n1.run(&undo)));
        }

        let stream = dial.tcp();
        stream.echo(1 << 16);
        let _narrow = narrow_hop(&lab.n1, &lab.a2);
        let too_big = || lab.proxy(&lab.n1).metric(r#"shunt_drops_total{reason="too-big"}"#);
        let before = too_big();
        stream.echo(1 << 16);
        assert!(too_big() > before);
        lab.forget_path_mtus();
    }
}

fn direct_routing_skips_the_stack_for_outside_clients_only(lab: &Lab) {
    let draft = || lab.service(&[&lab.a1]).load_balancer(&lab.n1);
    let [cluster, local, dsr] =
        [draft(), draft().external_local(), draft().annotate("forwarding", "dsr")].map(Draft::create);
    let _policy = lab.n1.firewall("filter hook forward priority 0", &["th dport 8080 drop"]);
    for family in FAMILIES {
        let encapsulated = lab.outside.dial(dsr.node_port(&lab.n3, family));
        wait_for_dsr(encapsulated);
        let [masqueraded, kept, direct] =
            [&cluster, &local, &dsr].map(|web| lab.outside.dial(web.load_balancer(family)));
        // IPv4 datagrams may need fragmenting on their way to a smaller MTU, so they cross the stack there.
        let has_udp = family == V6 || lab.wiring.network == Network::Routed;
        for (dial, is_kept) in [(masqueraded, false), (kept, true), (direct, true), (encapsulated, true)] {
            for seen in [dial.tcp().reply].into_iter().chain(has_udp.then(|| dial.udp().ask())) {
                let source = seen.client.ip();
                assert!(
                    if is_kept { source == lab.outside.ip(family) } else { lab.n1.owns(source) },
                    "{dial}: {source}"
                );
            }
        }
        [masqueraded, kept, direct, encapsulated].into_iter().for_each(|dial| dial.tcp().echo(1 << 20));
        assert_eq!(lab.vm.dial(cluster.load_balancer(family)).outcome(), Outcome::Dropped);
    }
    let agent = lab.proxy(&lab.n1);
    assert_eq!(status(agent)["routing"], "direct");
    assert!(agent.cli("doctor").stdout.contains("NetworkPolicy"));
    lab.forget_path_mtus();
}

fn xdp_devices(agent: &Proxy) -> Vec<Value> {
    let devices = status(agent)["devices"].as_array().cloned().unwrap();
    devices.into_iter().filter(|device| device["xdp"] == true).map(|device| device["name"].clone()).collect()
}

/// Lets a veth on n1 send from XDP.
fn poll_the_peer(lab: &Lab) -> Undo {
    let switch = |state| format!("ethtool -K {} gro {state}", lab.n1.peer_device);
    lab.router.temporarily(&switch("on"), &switch("off"))
}

/// Upgrades n1 from a release to `--xdp`, restarts it and turns XDP off again, all under traffic on these paths. The
/// first half of them is masqueraded, and the second uses DSR.
fn assert_xdp_carries(lab: &Lab, agents: &[Proxy; 3], paths: &[Dial], devices: &[&str]) {
    let agent = &agents[0];
    let mut streams: Vec<_> = paths.iter().map(|path| path.tcp()).collect();
    let flows: Vec<_> = paths.iter().map(|path| path.udp()).collect();
    let probes = || flows.iter().map(UdpFlow::probe).collect();
    // Nothing else may be sending meanwhile.
    let assert_forwarded = |stream: &Stream, packets: f64| {
        let before = agent.metric("shunt_xdp_packets_total");
        wait_until(&format!("XDP to forward {stream:?}"), || {
            stream.echo(1 << 17);
            agent.metric("shunt_xdp_packets_total") > before + packets
        });
    };
    for (flags, carried) in [("--xdp --routing direct", paths), ("--xdp", &paths[paths.len() / 2..])] {
        // A driver may lose a few frames while it sets up its queues for XDP.
        agent.restart_as(&ProxySpec::shunt().flags(flags));
        assert_eq!(xdp_devices(agent), devices);
        streams.extend(carried.iter().map(|path| path.tcp()));
        without_a_failure(probes(), || streams.iter().for_each(|stream| stream.echo(1 << 17)));
        streams.iter().for_each(|stream| assert_forwarded(stream, 80.0));
    }
    // By default, netfilter has the masqueraded flows, and XDP goes by what it has done.
    let web = lab.service(&[&lab.n3]).load_balancer(&lab.n1).submit();
    lab.settle_for(agents);
    for family in FAMILIES {
        let stream = lab.outside.dial(web.load_balancer(family)).tcp();
        let port = stream.socket.local_addr().unwrap().port();
        // After these mebibytes, of which TC has seen little, the FINs must not be taken for strays.
        assert_forwarded(&stream, 4000.0);
        assert!(pins::has_progress(&lab.n1, port));
        stream.close();
        wait_until("the programs to see the end", || !pins::has_progress(&lab.n1, port));
    }
    // These get no shortcut while shunt's conntrack has flows to their frontends.
    streams.extend(paths[..paths.len() / 2].iter().map(|path| path.tcp()));
    without_a_failure(probes(), || streams.iter().for_each(|stream| stream.echo(1 << 17)));
    without_a_failure(probes(), || agent.restart());
    agent.restart_as(&ProxySpec::shunt());
    assert_eq!(xdp_devices(agent), [""; 0]);
    streams.iter().for_each(|stream| stream.echo(1 << 16));
}

fn start_with_services(lab: &Lab) -> ([Proxy; 3], [Service<'_>; 2]) {
    let specs = [ProxySpec::released("0.1.0"), ProxySpec::shunt(), ProxySpec::shunt()];
    let agents = [0, 1, 2].map(|index| lab.start(lab.nodes()[index], &specs[index]));
    // A node's address is reached by the uplink on every network.
    let services =
        ["snat", "dsr"].map(|how| lab.service(&[&lab.n2]).load_balancer(&lab.n1).annotate("forwarding", how).submit());
    lab.settle_for(&agents);
    FAMILIES.into_iter().for_each(|family| wait_for_dsr(lab.outside.dial(services[1].load_balancer(family))));
    (agents, services)
}

fn load_balancers(services: &[Service]) -> Vec<SocketAddr> {
    services.iter().flat_map(|web| FAMILIES.map(|family| web.load_balancer(family))).collect()
}

fn xdp_forwards_on_a_veth(lab: &Lab) {
    let (_polling, (agents, services)) = (poll_the_peer(lab), start_with_services(lab));
    let paths: Vec<_> = load_balancers(&services).into_iter().map(|to| lab.outside.dial(to)).collect();
    assert_xdp_carries(lab, &agents, &paths, &["eth0"]);
}

/// Requests come in by the NIC, and leave by it for n2.
fn xdp_forwards_on_virtio_net(lab: &Lab) {
    let (nics, node) = (env::var("LAB_NICS").expect("the guest's NICs"), lab.n1.addresses);
    let _switch = lab.router.temporarily(
        &format!(
            "outside() {{ nsenter --net={nics} \"$(which ip)\" \"$@\"; }}
             outside link set nic0 netns router; outside link set nic1 netns n1
             ip link set nic0 master fabric up; ip link set to-n1 nomaster; ip neigh flush dev fabric"
        ),
        &format!("ip link set nic0 netns {nics}; ip link set to-n1 master fabric; ip neigh flush dev fabric"),
    );
    let move_uplink = |from: &str, to: &str| {
        format!(
            "for v in 4 6; do ip -$v route show dev {from} | grep via > /run/lab/routes$v; done
             ip addr flush dev {from} scope global; ip link set {to} up
             ip addr add {}/24 dev {to}; ip addr add {}/64 dev {to} nodad
             for v in 4 6; do while read -r route; do ip -$v route replace $route dev {to}; done < /run/lab/routes$v; done",
            node.v4, node.v6
        )
    };
    let undo = format!("{}; ip link set nic1 netns {nics}", move_uplink("nic1", "eth0"));
    let _uplink = lab.n1.temporarily(&move_uplink("eth0", "nic1"), &undo);
    [&lab.n2, &lab.n3].iter().for_each(|node| drop(node.run("ip neigh flush all")));
    let (agents, services) = start_with_services(lab);
    let paths: Vec<_> = load_balancers(&services).into_iter().map(|to| lab.outside.dial(to)).collect();
    assert_xdp_carries(lab, &agents, &paths, &["nic1"]);
}

fn xdp_displaces_nothing_and_says_where_it_cannot_run(lab: &Lab) {
    let agent = lab.start(&lab.n1, &ProxySpec::shunt().flags("--xdp"));
    agent.says("shunt cannot use XDP on eth0: a veth can send from XDP only if its peer has GRO on");

    let _polling = poll_the_peer(lab);
    let flags = "--xdp --mode coexist --service-proxy-name other --status-bind-address 127.0.0.1:10267";
    let other = lab.start(&lab.n1, &ProxySpec::shunt().flags(flags));
    let attached = || lab.n1.try_run("ip -j link show eth0").json()[0]["xdp"]["prog"]["id"].clone();
    let theirs = attached();
    assert!(theirs.is_number());
    agent.restart();
    agent.says("shunt cannot use XDP on eth0: it already has another XDP program");
    assert_eq!(attached(), theirs);
    other.remove();
    assert!(attached().is_null());
}
