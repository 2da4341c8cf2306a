//! `doctor` on host firewalls, in nftables and both kinds of iptables.

use shunt_lab::*;

use super::{
    assert_line,
    doctor::{assert_passes, findings},
};

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(bypassed_nftables_rules_are_found).once(), scenario!(bypassed_iptables_rules_are_found).once()]
}

fn bypassed_nftables_rules_are_found(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a2]).load_balancer(&lab.n1).create());
    let (port, client) = (web.node_port_number(), lab.outside.ip(V4));
    let (early, forward) = ("filter hook prerouting priority raw", "filter hook forward priority 0");
    for (hook, rule) in [
        (early, format!("tcp dport {port} drop")),
        (early, "tcp dport 30000-32767 reject".into()),
        (early, format!("tcp dport {{ 9, {port} }} drop")),
        (early, format!("ip daddr {}/21 drop", web.load_balancer(V4).ip())),
        (early, format!("ip6 daddr {} tcp dport 80 drop", web.load_balancer(V6).ip())),
        ("filter hook ingress device eth0 priority 0", format!("ip saddr {client} drop")),
        (forward, format!("ip saddr {client} drop")),
        (forward, format!("meta l4proto tcp ct original proto-dst {port} drop")),
    ] {
        let _rule = lab.n1.firewall(hook, &[&rule]);
        let remedy = if hook == forward { "--routing stack" } else { "--external-path kernel" };
        assert_line(&findings(agent, "firewall"), &["warning", "chain rules of table inet lab", remedy]);
        for to in web.external_frontends(&lab.n1) {
            assert_eq!(lab.outside.dial(to).outcome(), "a2", "shunt does bypass {rule}");
        }
    }
    let harmless =
        ["tcp dport 22 drop", "tcp dport 100-200 drop", "ip daddr 172.16.0.0/12 drop", "ct state invalid drop"];
    let _harmless = [
        lab.n1.firewall(early, &harmless),
        // kube-proxy translates before these too.
        lab.n1.firewall("filter hook input priority 0", &[&format!("tcp dport {port} drop")]),
        lab.n1.firewall("filter hook prerouting priority 0", &[&format!("tcp dport {port} drop")]),
    ];
    assert_passes(agent, "firewall");
}

fn bypassed_iptables_rules_are_found(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a2]).load_balancer(&lab.n1).create());
    let port = web.node_port_number();
    for (tool, family) in [("iptables-nft", V4), ("iptables-legacy", V4), ("ip6tables-legacy", V6)] {
        // In a chain of its own, as firewall managers have them.
        let with = |table: &str, hook: &str, rule: &str| {
            let run = format!("{tool} -t {table}");
            lab.n1.temporarily(
                &format!("{run} -N guard; {run} -A guard {rule}; {run} -A {hook} -j guard"),
                &format!("{run} -D {hook} -j guard; {run} -F guard; {run} -X guard"),
            )
        };
        for (table, hook, rule) in [
            ("raw", "PREROUTING", format!("-p udp --dport {port} -j DROP")),
            ("raw", "PREROUTING", "-p tcp -m multiport --dports 9,30000:32767 -j DROP".into()),
            ("mangle", "PREROUTING", format!("-d {} -j DROP", web.load_balancer(family).ip())),
            ("filter", "FORWARD", format!("-s {} -j REJECT", lab.outside.ip(family))),
            ("filter", "FORWARD", format!("-p tcp -m conntrack --ctorigdstport {port} -j DROP")),
        ] {
            let _rule = with(table, hook, &rule);
            let found = findings(agent, "firewall");
            assert!(found.contains("warning") && found.contains("chain guard"), "{tool} {rule}: {found}");
        }
        for rule in [
            "-p tcp --dport 22 -j DROP",
            "-p tcp -m multiport --dports 9,90:99 -j DROP",
            "-m conntrack --ctstate INVALID -j DROP",
        ] {
            let _rule = with("mangle", "PREROUTING", rule);
            assert_passes(agent, "firewall");
        }
        let _policy = lab.n1.temporarily(&format!("{tool} -P FORWARD DROP"), &format!("{tool} -P FORWARD ACCEPT"));
        assert_line(&findings(agent, "firewall"), &["warning", "chain FORWARD"]);
    }
    let nat = "iptables-legacy -t nat";
    let _leftover = lab.n1.temporarily(&format!("{nat} -N KUBE-SERVICES"), &format!("{nat} -X KUBE-SERVICES"));
    assert_line(&findings(agent, "kube-proxy-rules"), &["warning", "in iptables-legacy"]);
}
