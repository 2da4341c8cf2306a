//! Sharing a node with the real kube-proxy, or with another shunt.

use std::net::Ipv4Addr;

use shunt_lab::*;

use crate::support::{kube_proxy::served_by_kube_proxy, *};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(shunt_joins_nftables).on(Wiring::OVERLAY),
        scenario!(shunt_joins_iptables).once(),
        scenario!(nftables_joins_shunt).once(),
        scenario!(iptables_joins_shunt).on(Wiring::OVERLAY),
        scenario!(a_label_hands_a_service_over_from_nftables).once(),
        scenario!(a_label_hands_a_service_over_from_iptables).on(Wiring::OVERLAY),
        scenario!(two_named_agents_share_a_node).once(),
        scenario!(the_kernel_can_keep_outside_traffic).once(),
        scenario!(replace_mode_takes_the_ports_once_they_are_free).once(),
        scenario!(only_replace_mode_sets_the_conntrack_timeouts).once(),
    ];
    all.map(Scenario::bare).into()
}

pub fn coexisting() -> ProxySpec {
    ProxySpec::shunt().flags("--mode coexist")
}

/// Waits until kube-proxy has programmed a Service, which traffic cannot show while shunt serves it too.
pub fn wait_for_rules(node: &Node, service: &Service) {
    let Addresses { v4, v6 } = service.draft().cluster_ips();
    wait_until("kube-proxy's rules", || {
        let rules = node.run("nft list ruleset 2>/dev/null; iptables-save; ip6tables-save");
        [v4.to_string(), v6.to_string()].iter().all(|ip| rules.contains(ip))
    });
}

fn both_run(lab: &Lab, first: &ProxySpec, second: &ProxySpec) {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n1, &lab.n3]).load_balancer(&lab.n1).submit();
    let paths = every_path(lab, &web);
    let (_first, second) = (lab.start(&lab.n1, first), lab.prepare(&lab.n1, second));
    undisturbed(&paths, || second.restart());
    for path in &paths {
        path.reaches(&["a1", "a2", "n1", "n3"]);
        (0..4).for_each(|_| path.tcp().echo(1 << 16));
        assert!(!served_by_kube_proxy(lab, *path), "shunt should serve {path}");
    }
    let health = lab.n1.get((Ipv4Addr::LOCALHOST, 10256), "/healthz").unwrap();
    assert_eq!((health.status, health.headers.get("server")), (200, None), "kube-proxy keeps its ports");

    let flows: Vec<_> = paths.iter().map(|path| path.connected_udp()).inspect(|flow| drop(flow.ask())).collect();
    web.submit(|web| web.backends(&[&lab.b2]));
    flows.iter().for_each(|flow| flow.moves_to("b2"));
}

fn shunt_joins_nftables(lab: &Lab) {
    both_run(lab, &ProxySpec::kube_proxy("nftables"), &coexisting());
}

fn shunt_joins_iptables(lab: &Lab) {
    both_run(lab, &ProxySpec::kube_proxy("iptables"), &coexisting());
}

fn nftables_joins_shunt(lab: &Lab) {
    both_run(lab, &coexisting(), &ProxySpec::kube_proxy("nftables"));
}

fn iptables_joins_shunt(lab: &Lab) {
    both_run(lab, &coexisting(), &ProxySpec::kube_proxy("iptables"));
}

fn hand_over(lab: &Lab, mode: &'static str) {
    let theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy(mode));
    let ours = lab.start(&lab.n1, &coexisting().flags("--service-proxy-name trial"));
    let plain = lab.service(&[&lab.a3]).load_balancer(&lab.n1).submit();
    let web = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).submit();
    lab.settle_for([&theirs]);
    let paths = every_path(lab, &web);
    let mut old = Vec::new();
    undisturbed(&every_path(lab, &plain), || {
        for name in [None, Some("trial"), None] {
            web.submit(|web| web.proxy_name(name));
            [&theirs, &ours].into_iter().for_each(|proxy| lab.settle_for([proxy]));
            for path in &paths {
                path.reaches(&["a1", "a2"]);
                path.connected_udp().ask();
                assert_eq!(served_by_kube_proxy(lab, *path), name.is_none(), "{path} with the label {name:?}");
                old.push(path.tcp());
            }
            old.iter().for_each(|stream| stream.echo(100));
        }
    });
}

fn a_label_hands_a_service_over_from_nftables(lab: &Lab) {
    hand_over(lab, "nftables");
}

fn a_label_hands_a_service_over_from_iptables(lab: &Lab) {
    hand_over(lab, "iptables");
}

fn two_named_agents_share_a_node(lab: &Lab) {
    let start = |name: &str, port: u16| {
        let flags = format!("--service-proxy-name {name} --status-bind-address 127.0.0.1:{port}");
        let service = lab.service(&[&lab.a1, &lab.a2, &lab.n2]).load_balancer(&lab.n1).proxy_name(Some(name)).submit();
        (lab.start(&lab.n1, &coexisting().flags(&flags)), service)
    };
    let ((red, reds), (blue, blues)) = (start("red", 10270), start("blue.example", 10271));
    for service in [&reds, &blues] {
        every_path(lab, service).iter().for_each(|path| path.reaches(&["a1", "a2", "n2"]));
    }
    undisturbed(&every_path(lab, &blues), || {
        red.restart();
        red.remove();
    });
    lab.outside.dial(reds.node_port(&lab.n1, V4)).is_refused();

    red.restart();
    [&red, &blue].into_iter().for_each(Proxy::kill);
    red.cli("cleanup").success();
    assert!(!lab.n1.bpf_root().join("shunt").exists(), "without a name, cleanup removes every agent's state");
    lab.outside.dial(blues.node_port(&lab.n1, V4)).is_refused();
}

fn the_kernel_can_keep_outside_traffic(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).submit();
    let _theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    let _ours = lab.start(&lab.n1, &coexisting().flags("--external-path kernel"));
    for path in every_path(lab, &web) {
        path.reaches(&["a1", "a2"]);
        assert_eq!(served_by_kube_proxy(lab, path), path.host.name == "outside", "{path}");
    }
    let rule = format!("tcp dport {} drop", web.node_port_number());
    let _host_firewall = lab.n1.firewall("filter hook prerouting priority raw", &[&rule]);
    assert_eq!(lab.outside.dial(web.node_port(&lab.n1, V4)).outcome(), Outcome::Dropped);
}

fn replace_mode_takes_the_ports_once_they_are_free(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).load_balancer(&lab.n1).external_local().submit();
    let ports = [(lab.n1.ip(V4), 10256).into(), (Ipv4Addr::LOCALHOST, 10249).into(), web.health_port(&lab.n1, V4)];
    let is_shunt = |port| {
        lab.n1.get(port, "/healthz").ok().map(|answer| answer.status == 200 && answer.headers.contains_key("server"))
    };
    let theirs = lab.start(&lab.n1, &ProxySpec::kube_proxy("nftables"));
    wait_eq("kube-proxy's ports", [Some(false); 3], || ports.map(is_shunt));
    let _ours = lab.start(&lab.n1, &ProxySpec::shunt());
    assert_eq!(ports.map(is_shunt), [Some(false); 3]);
    theirs.remove();
    wait_eq("the ports to be shunt's", [Some(true); 3], || ports.map(is_shunt));
}

fn only_replace_mode_sets_the_conntrack_timeouts(lab: &Lab) {
    let config = json!({"conntrack": {"tcpEstablishedTimeout": "2h0m0s", "tcpCloseWaitTimeout": "1h0m0s"}});
    let timeouts = || {
        lab.n1.run(
            "cd /proc/sys/net/netfilter; cat nf_conntrack_tcp_timeout_established nf_conntrack_tcp_timeout_close_wait",
        )
    };
    let before = timeouts();
    let agent = lab.start(&lab.n1, &coexisting().config(config.clone()));
    assert_eq!(timeouts(), before);
    agent.restart_as(&ProxySpec::shunt().config(config));
    wait_eq("the timeouts", "7200\n3600\n", timeouts);
    agent.restart();
    agent.remove();
    assert_eq!(timeouts(), before);
}
