//! Putting shunt on a live node, and taking it off again.

mod drain;
mod takeover;

use std::thread;

use shunt_lab::*;

use crate::{
    coexistence::{coexisting, wait_for_rules},
    support::{
        foreign::ForeignProgram,
        kube_proxy::{Witness, served_by_kube_proxy},
        *,
    },
};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(flows_outlive_a_move_from_nftables_and_back).on(Wiring::OVERLAY),
        scenario!(flows_outlive_a_move_from_iptables_and_back).once(),
        scenario!(drain_waits_for_the_flows_that_shunt_carries_itself).once(),
        scenario!(snat_avoids_the_ports_of_kube_proxys_connections).once(),
        scenario!(a_handshake_that_kube_proxy_began_stays_with_it).once(),
        scenario!(drain_needs_kube_proxy_and_can_be_undone).once(),
        scenario!(cleanup_restores_the_node_exactly),
    ];
    let more = drain::scenarios().into_iter().chain(takeover::scenarios()).map(Scenario::once);
    all.into_iter().chain(more).map(Scenario::bare).collect()
}

fn there_and_back(lab: &Lab, mode: &'static str) {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n3]).load_balancer(&lab.n1).submit();
    let paths = every_path(lab, &web);
    let theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy(mode));
    let ours = lab.prepare(&lab.n1, &coexisting());
    let oldest = Flows::open(&paths);
    without_a_failure(oldest.probes().into_iter().chain(new_connections(&paths)).collect(), || {
        ours.restart();
        theirs.remove();
        ours.restart_as(&ProxySpec::shunt());
    });

    let under_shunt = Flows::open(&paths);
    let lasting = [&oldest, &under_shunt].into_iter().flat_map(Flows::probes);
    without_a_failure(lasting.chain(new_connections(&paths)).collect(), || {
        ours.restart_as(&coexisting());
        theirs.restart();
        wait_for_rules(&lab.n1, &web);
        ours.cli("drain").success();
        paths.iter().for_each(|&path| assert!(served_by_kube_proxy(lab, path), "{path}"));
        undisturbed(&paths, || ours.remove());
    });
}

fn flows_outlive_a_move_from_nftables_and_back(lab: &Lab) {
    there_and_back(lab, "nftables");
}

fn flows_outlive_a_move_from_iptables_and_back(lab: &Lab) {
    there_and_back(lab, "iptables");
}

fn drain_waits_for_the_flows_that_shunt_carries_itself(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n3]).load_balancer(&lab.n1).submit();
    let paths = FAMILIES.map(|family| lab.outside.dial(web.load_balancer(family)));
    let _theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    let ours = lab.start(&lab.n1, &coexisting().flags("--routing direct"));
    let carried = Flows::open(&paths);
    let drain = without_a_failure(carried.probes().into_iter().chain(new_connections(&paths)).collect(), || {
        ours.cli("drain --timeout 1s").failure();
        let drain = Daemon::start("n1-drain", &mut ours.command("drain"));
        wait_until("new flows to go to kube-proxy", || paths.iter().all(|&path| served_by_kube_proxy(lab, path)));
        wait_until("drain to show its progress", || !drain.log().is_empty());
        drain
    });
    drain.assert_running();

    let Flows { streams, datagrams } = carried;
    undisturbed(&paths, || {
        streams.into_iter().for_each(Stream::close);
        assert!(drain.wait().success(), "drain failed: {}", drain.log());
        ours.remove();
    });
    // A UDP flow may change its backend when shunt goes, but is still answered.
    for flow in &datagrams {
        wait_until("a UDP flow to be answered by way of kube-proxy", || flow.outcome(UdpFlow::SMALLEST).is_answered());
    }
}

fn snat_avoids_the_ports_of_kube_proxys_connections(lab: &Lab) {
    let services = [&lab.a1, &lab.a2].map(|backend| lab.service(&[backend]).node_port().submit());
    let paths = services.iter().flat_map(|web| FAMILIES.map(|family| lab.outside.dial(web.node_port(&lab.n1, family))));
    let paths: Vec<_> = paths.collect();
    let _theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    // So many that each path would draw a taken port several times.
    let old: Vec<_> = paths.iter().flat_map(|path| (0..600).map(|_| path.tcp())).collect();
    // shunt's own SNAT learns that a port is taken from the backend's answer, and the client repeats its SYN at once.
    let ways: [(_, fn(_) -> _); 2] =
        [("--routing auto", Dial::try_tcp_with_no_loss), ("--routing direct", Dial::try_tcp)];
    for (routing, connect) in ways {
        let _ours = lab.start(&lab.n1, &coexisting().flags(routing));
        for path in &paths {
            assert!(!served_by_kube_proxy(lab, *path));
            (0..1000).for_each(|_| connect(*path).unwrap().abort());
        }
    }
    old.iter().for_each(|stream| stream.echo(100));
    old.into_iter().for_each(Stream::abort);
}

/// Before Linux 6.6, shunt's own start can lose a packet of the handshake, since adding a qdisc drops some.
fn a_handshake_that_kube_proxy_began_stays_with_it(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().submit();
    let dials = FAMILIES.map(|family| lab.outside.dial(web.node_port(&lab.n1, family)));
    let _theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    dials.iter().for_each(|dial| dial.becomes("a2"));
    let witness = Witness::new(lab);
    let loss = lab.a2.firewall("filter hook input priority 0", &["meta l4proto tcp drop"]);
    thread::scope(|scope| {
        let clients = dials.map(|dial| scope.spawn(move || dial.patience(2 * PATIENCE).tcp()));
        for (family, dial) in ["ipv4", "ipv6"].into_iter().zip(dials) {
            let query = format!("conntrack -L -f {family} -p tcp --state SYN_SENT --dport {}", dial.to.port());
            wait_until("kube-proxy to take the SYN", || !lab.n1.run(&query).trim().is_empty());
        }
        let _ours = lab.start(&lab.n1, &coexisting());
        drop(loss);
        for (client, dial) in clients.into_iter().zip(dials) {
            assert!(witness.saw(dial, &client.join().unwrap()), "shunt took {dial}'s repeated SYN");
            assert!(!served_by_kube_proxy(lab, dial));
        }
    });
}

fn drain_needs_kube_proxy_and_can_be_undone(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).submit();
    let (paths, dial) = (every_path(lab, &web), lab.outside.dial(web.node_port(&lab.n1, V4)));
    let ours = lab.start(&lab.n1, &ProxySpec::shunt());
    let held = dial.tcp();
    // In replace mode shunt itself answers on kube-proxy's health port, and must not be taken in by that.
    assert!(ours.cli("drain --timeout 1s").failure().contains("kube-proxy"));
    dial.reaches(&["a1", "a2"]);

    ours.cli("drain --force --timeout 200ms").success();
    for _ in ["at once", "after a restart"] {
        dial.is_refused();
        assert_eq!(lab.n1.dial(web.cluster_ip(V4)).udp().outcome(UdpFlow::SMALLEST), Outcome::Dropped);
        ours.restart();
    }
    held.echo(100);

    let _theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    undisturbed(&paths, || {
        ours.cli("drain --undo").success();
        wait_until("new flows to go to shunt", || paths.iter().all(|&path| !served_by_kube_proxy(lab, path)));
    });
    held.echo(100);
}

fn cleanup_restores_the_node_exactly(lab: &Lab) {
    let foreign = [ForeignProgram::on_device(&lab.n1, "eth0", "ingress"), ForeignProgram::on_cgroup(&lab.n1)];
    let state = || {
        lab.n1.run(&format!(
            "bpftool net; bpftool cgroup tree {}; tc qdisc; nft --stateless list ruleset
             ip -br link; ip -br addr; ip rule; ip -6 rule; ip route; find {} {} | sort
             grep -rs . /proc/sys/net/ipv4/conf /proc/sys/net/ipv6/conf /proc/sys/net/netfilter/*timeout* | sort",
            lab.n1.cgroup_root().display(),
            lab.n1.bpf_root().display(),
            lab.n1.run_dir().display()
        ))
    };
    let before = state();
    let web = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).submit();
    let agent = lab.start(&lab.n1, &ProxySpec::shunt());
    every_path(lab, &web).iter().for_each(|path| path.reaches(&["a1", "a2"]));
    assert_ne!(state(), before);
    assert!(agent.cli("cleanup").failure().contains("running"), "cleanup must not pull state from under an agent");

    agent.remove();
    for _ in ["once", "again"] {
        let after = state();
        let differing =
            |a: &str, b: &str| a.lines().filter(|line| !b.contains(line)).map(String::from).collect::<Vec<_>>();
        assert!(after == before, "gone: {:#?}\nnew: {:#?}", differing(&before, &after), differing(&after, &before));
        agent.cli("cleanup").success();
    }
    lab.outside.dial(web.node_port(&lab.n1, V4)).is_refused();
    assert_eq!(lab.vm.dial(web.cluster_ip(V4)).outcome(), Outcome::Dropped);
    foreign.iter().for_each(|program| program.assert_sees(1, || drop(lab.n1.dial(lab.n2.address(V4)).tcp())));
}
