//! iptables' FORWARD chain with the policy DROP, as Docker and ufw set it.

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(node_ports_pass_in_iptables_nft).bare(),
        scenario!(node_ports_pass_in_iptables_legacy).bare().once(),
        scenario!(dsr_reaches_a_local_pod).once(),
        scenario!(kube_proxys_nftables_mode_leaves_the_chain_closed).bare().once(),
    ]
}

fn own_rules(lab: &Lab, tool: &str) -> usize {
    lab.n1.run(&format!("{tool} -S FORWARD")).matches("shunt-default").count()
}

fn close(lab: &Lab, tool: &str) -> Undo {
    lab.n1.temporarily(&format!("{tool} -P FORWARD DROP"), &format!("{tool} -P FORWARD ACCEPT"))
}

fn node_ports_pass(lab: &Lab, tools: [&str; 2]) {
    let agents = lab.start_everywhere(&ProxySpec::shunt().flags("--check-interval 1s"));
    let ways = [("snat", &lab.a1), ("snat", &lab.a2), ("dsr", &lab.a2)];
    let services = ways.map(|(how, backend)| lab.service(&[backend]).node_port().annotate("forwarding", how).submit());
    lab.settle_for(&agents);
    for (tool, family) in tools.into_iter().zip(FAMILIES) {
        let dials = services.each_ref().map(|web| lab.outside.dial(web.node_port(&lab.n1, family)));
        // A jump from a later chain, and a rule with counters, must come through each edit as they were.
        let _others = lab.n1.temporarily(
            &format!(
                "{tool} -N guard; {tool} -A guard -s {} -j DROP; {tool} -A OUTPUT -p sctp -j guard",
                lab.outside.ip(family)
            ),
            &format!("{tool} -F FORWARD; {tool} -D OUTPUT -p sctp -j guard; {tool} -F guard; {tool} -X guard"),
        );
        lab.n1
            .run(&format!("printf '*filter\\n[5:600] -A guard -p sctp -j RETURN\\nCOMMIT\\n' | {tool}-restore -n -c"));
        let counted = || {
            let saved = lab.n1.run(&format!("{tool}-save -c -t filter"));
            saved.lines().filter(|line| line.contains("-p sctp")).map(String::from).collect::<Vec<_>>()
        };
        let before = counted();
        assert_eq!(own_rules(lab, tool), 0, "the policy is ACCEPT");

        let closed = close(lab, tool);
        wait_eq("shunt's rules", 2, || own_rules(lab, tool));
        dials.iter().zip(ways).for_each(|(dial, (_, backend))| dial.reaches(&[&backend.name]));
        assert_eq!(lab.client.dial(lab.a2.address(family)).outcome(), Outcome::Dropped, "no Service is involved");

        lab.n1.run(&format!("{tool} -A FORWARD -j guard"));
        let first_rule = || lab.n1.run(&format!("{tool} -S FORWARD 1"));
        wait_eq("shunt's rules to go last", "-A FORWARD -j guard\n", first_rule);
        dials.iter().for_each(|dial| assert_eq!(dial.outcome(), Outcome::Dropped, "{dial} is banned"));
        lab.n1.run(&format!("{tool}-save -c -t filter | {tool}-restore -c"));
        dials.iter().for_each(|dial| dial.from(outside_address(lab, family, 1)).tcp().echo(1 << 16));
        assert_eq!(status(&agents[0])["warnings"], json!([]));

        agents[0].remove();
        assert_eq!(own_rules(lab, tool), 0, "after cleanup");
        agents[0].restart();
        wait_eq("shunt's rules", 2, || own_rules(lab, tool));
        drop(closed);
        wait_eq("shunt's rules", 0, || own_rules(lab, tool));

        // Some distributions end the chain with a rule, in place of a policy.
        lab.n1.run(&format!("{tool} -A FORWARD -j REJECT"));
        wait_eq("shunt's rules", 2, || own_rules(lab, tool));
        assert!(lab.n1.run(&format!("{tool} -S FORWARD 4")).contains("REJECT"));
        dials.iter().for_each(|dial| dial.from(outside_address(lab, family, 1)).tcp().echo(1 << 16));
        lab.client.dial(lab.a2.address(family)).is_refused();
        lab.n1.run(&format!("{tool} -D FORWARD -j REJECT"));
        wait_eq("shunt's rules", 0, || own_rules(lab, tool));
        assert_eq!(counted(), before);
    }
}

fn node_ports_pass_in_iptables_nft(lab: &Lab) {
    node_ports_pass(lab, ["iptables-nft", "ip6tables-nft"]);
}

fn node_ports_pass_in_iptables_legacy(lab: &Lab) {
    node_ports_pass(lab, ["iptables-legacy", "ip6tables-legacy"]);
}

/// Such a flow is not masqueraded, so it lacks kube-proxy's mark.
fn dsr_reaches_a_local_pod(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).node_port().annotate("forwarding", "dsr").create();
    let closed = close(lab, "iptables-nft");
    wait_eq("shunt's rules", 2, || own_rules(lab, "iptables-nft"));
    let dial = lab.outside.dial(web.node_port(&lab.n1, V4));
    assert_eq!(dial.outcome(), "a1");
    assert_source_kept(dial);
    drop(closed);
    wait_eq("shunt's rules", 0, || own_rules(lab, "iptables-nft"));
}

fn kube_proxys_nftables_mode_leaves_the_chain_closed(lab: &Lab) {
    let (web, _closed) = (lab.service(&[&lab.a1]).node_port().submit(), close(lab, "iptables-nft"));
    let dial = lab.outside.dial(web.node_port(&lab.n1, V4));
    let agent = lab.start(&lab.n1, &ProxySpec::shunt());
    dial.becomes("a1");
    agent.restart_as(&ProxySpec::shunt().config(json!({"mode": "nftables"})));
    dial.becomes(Outcome::Dropped);
    assert_eq!(own_rules(lab, "iptables-nft"), 0);
}
