//! The node's firewall stops the clients that it would stop under kube-proxy.

use std::thread;

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_ban_holds_at_every_hook),
        scenario!(a_ban_can_name_the_frontend_or_the_backend).once(),
        scenario!(a_ban_that_names_a_cluster_ip_stops_pods_and_the_node),
        scenario!(sockets_are_translated_only_while_no_rule_could_tell).shunt_only().once(),
        scenario!(iptables_bans_hold).once(),
        scenario!(a_ban_cuts_open_flows).once(),
        scenario!(a_ban_made_while_the_agent_is_down_holds).once(),
        scenario!(a_rate_limit_counts_every_connection_and_datagram).once(),
        scenario!(rules_that_kube_proxy_gets_ahead_of_stop_nobody).once(),
    ]
}

const RAW: &str = "filter hook prerouting priority raw";
const AFTER_DNAT: &str = "filter hook prerouting priority 0";
const FORWARD: &str = "filter hook forward priority -1";

/// Load balancers at n1: by SNAT and then by DSR, each to a local backend and then to a remote one.
fn balancers(lab: &Lab) -> [Service<'_>; 4] {
    let ways = [("snat", &lab.a1), ("snat", &lab.a2), ("dsr", &lab.a1), ("dsr", &lab.a2)];
    let services =
        ways.map(|(how, backend)| lab.service(&[backend]).load_balancer(&lab.n1).annotate("forwarding", how).submit());
    lab.settle();
    services
}

fn entrances<'a>(lab: &'a Lab, services: &[Service], families: &[Family]) -> Vec<Dial<'a>> {
    let of = |web: &Service, family| [web.node_port(&lab.n1, family), web.load_balancer(family)];
    let frontends = services.iter().flat_map(|web| families.iter().flat_map(move |&family| of(web, family)));
    frontends.map(|to| lab.outside.dial(to)).collect()
}

/// Applies `rule` to the TCP and UDP of the outside client's first address, in each family.
fn ban(lab: &Lab, hook: &str, rule: &str) -> Undo {
    let Addresses { v4, v6 } = lab.outside.addresses;
    let rules = [format!("ip saddr {v4}"), format!("ip6 saddr {v6}")];
    let [v4, v6] = rules.map(|source| format!("{source} meta l4proto {{ tcp, udp }} {rule}"));
    lab.n1.firewall(hook, &[&v4, &v6])
}

/// Asserts that the outside client gets no answer at its first address, and does at its second.
#[track_caller]
fn assert_banned(lab: &Lab, dials: &[Dial], rule: &str) {
    let check = |dial: Dial| {
        assert_eq!(dial.outcome(), Outcome::Dropped, "TCP from {dial}, against {rule}");
        assert_eq!(dial.udp().outcome(UdpFlow::SMALLEST), Outcome::Dropped, "UDP from {dial}, against {rule}");
        let other = dial.from(outside_address(lab, Family::of(dial.to.ip()), 1));
        other.tcp().echo(100);
        other.udp().ask();
    };
    thread::scope(|scope| dials.iter().for_each(|&dial| drop(scope.spawn(move || check(dial)))));
}

fn a_ban_holds_at_every_hook(lab: &Lab) {
    let dials = entrances(lab, &balancers(lab), &FAMILIES);
    let (ingress, postrouting) = ("filter hook ingress device eth0 priority 0", "filter hook postrouting priority 0");
    // Talos filters at -110, just before DNAT.
    for hook in [ingress, RAW, "filter hook prerouting priority -110", AFTER_DNAT, FORWARD, postrouting] {
        let _ban = ban(lab, hook, "drop");
        assert_banned(lab, &dials, hook);
    }
}

fn a_ban_can_name_the_frontend_or_the_backend(lab: &Lab) {
    let services = balancers(lab);
    let dials = entrances(lab, &services, &FAMILIES);
    let ports = format!("{{ {SERVICE_PORT}, 30000-32767 }}");
    for (hook, rule) in [
        (RAW, format!("th dport {ports} drop")),
        ("filter hook prerouting priority -110", format!("ct state new th dport {ports} drop")),
        (AFTER_DNAT, format!("th dport {BACKEND_PORT} drop")),
        (FORWARD, format!("th dport {BACKEND_PORT} drop")),
        (FORWARD, format!("ct original proto-dst {ports} drop")),
        (FORWARD, "ct status dnat drop".into()),
    ] {
        let _ban = ban(lab, hook, &rule);
        assert_banned(lab, &dials, &rule);
    }
    let dials = services.each_ref().map(|web| lab.outside.dial(web.load_balancer(V4)));
    let addresses = dials.map(|dial| dial.to.ip().to_string()).join(", ");
    for (hook, field) in [(RAW, "ip daddr"), (FORWARD, "ct original ip daddr")] {
        let rule = format!("ip saddr {} {field} {{ {addresses} }} drop", lab.outside.ip(V4));
        let _ban = lab.n1.firewall(hook, &[&rule]);
        assert_banned(lab, &dials, &rule);
    }
}

fn a_ban_that_names_a_cluster_ip_stops_pods_and_the_node(lab: &Lab) {
    let [banned, other] = [(); 2].map(|()| lab.service(&[&lab.a2, &lab.a3]).create());
    let (to, output) = (banned.cluster_ip(V4), "filter hook output priority 0");
    let iptables = |rule: String| {
        lab.n1.temporarily(&format!("iptables-nft -I {rule} -j DROP"), &format!("iptables-nft -D {rule} -j DROP"))
    };
    let nft = |hook, field| lab.n1.firewall(hook, &[&format!("{field} {} drop", to.ip())]);
    let bans: [(&Host, &dyn Fn() -> Undo); 6] = [
        (&lab.client, &|| nft(RAW, "ip daddr")),
        (&lab.client, &|| nft(FORWARD, "ct original ip daddr")),
        (&lab.client, &|| iptables(format!("PREROUTING -t mangle -d {}", to.ip()))),
        (&lab.client, &|| iptables(format!("FORWARD -m conntrack --ctorigdst {}", to.ip()))),
        (&lab.n1, &|| nft("filter hook output priority raw", "ip daddr")),
        (&lab.n1, &|| nft(output, "ct original ip daddr")),
    ];
    for (nth, (client, ban)) in bans.into_iter().enumerate() {
        client.dial(to).tcp();
        let _ban = ban();
        wait_until(&format!("ban {nth} to hold"), || !client.dial(to).outcome().is_answered());
        client.dial(other.cluster_ip(V4)).reaches(&["a2", "a3"]);
    }
}

fn sockets_are_translated_only_while_no_rule_could_tell(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).create();
    let dial = lab.client.dial(web.cluster_ip(V4));
    let has_nat = || {
        let port = dial.tcp().reply.client.port();
        !lab.n1.run(&format!("conntrack -L -p tcp -d {} --sport {port}", dial.to.ip())).is_empty()
    };
    let _harmless = [ban(lab, FORWARD, "th dport 22 drop"), lab.n1.firewall(RAW, &["ip saddr 100.64.0.0/10 drop"])];
    wait_eq("NAT, beside rules that cannot tell", false, has_nat);
    let asking = lab.n1.firewall(FORWARD, &["ct status dnat accept"]);
    wait_eq("NAT, beside a rule that asks for it", true, has_nat);
    drop(asking);
    wait_eq("NAT, once that rule has gone", false, has_nat);
    let legacy = lab.n1.temporarily("iptables-legacy -A INPUT -p sctp", "iptables-legacy -D INPUT -p sctp");
    wait_eq("NAT, beside a rule in iptables-legacy", true, has_nat);
    drop(legacy);
    wait_eq("NAT, once that has gone too", false, has_nat);
    lab.proxy(&lab.n1).kill();
    wait_eq("NAT, once the agent has been down for a while", true, has_nat);
    lab.proxy(&lab.n1).restart();
    wait_eq("NAT, with the agent back", false, has_nat);
}

fn iptables_bans_hold(lab: &Lab) {
    let services = balancers(lab);
    for (tool, family) in [("iptables-nft", V4), ("iptables-legacy", V4), ("ip6tables-legacy", V6)] {
        let dials = services.each_ref().map(|web| lab.outside.dial(web.node_port(&lab.n1, family)));
        for (table, chain, test) in [
            ("raw", "PREROUTING", "-m multiport --dports 9,30000:32767".into()),
            ("mangle", "PREROUTING", format!("-d {}", lab.n1.ip(family))),
            ("filter", "FORWARD", String::new()),
            ("filter", "FORWARD", "-m conntrack --ctorigdstport 30000:32767".into()),
        ] {
            let rule = format!("{chain} -s {} -p $p {test} -j DROP", lab.outside.ip(family));
            let [insert, delete] =
                ["-I", "-D"].map(|verb| format!("for p in tcp udp; do {tool} -t {table} {verb} {rule}; done"));
            let _ban = lab.n1.temporarily(&insert, &delete);
            assert_banned(lab, &dials, &insert);
        }
    }
}

fn a_ban_cuts_open_flows(lab: &Lab) {
    let services = balancers(lab);
    for hook in [RAW, FORWARD] {
        let flows: Vec<_> = entrances(lab, &services, &FAMILIES).into_iter().map(Dial::udp).collect();
        // Of a connection that DSR sends on, the entry node's firewall sees only the SYN.
        let streams: Vec<_> = entrances(lab, &services[..3], &FAMILIES).into_iter().map(Dial::tcp).collect();
        flows.iter().for_each(|flow| (0..3).for_each(|_| drop(flow.ask())));
        streams.iter().for_each(|stream| stream.echo(1 << 16));
        let _ban = ban(lab, hook, "drop");
        thread::scope(|scope| {
            for flow in &flows {
                scope.spawn(|| wait_eq(hook, Outcome::Dropped, || flow.outcome(UdpFlow::SMALLEST)));
            }
            for stream in &streams {
                stream.socket.set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
                scope.spawn(move || assert!(stream.try_echo(100).is_err(), "{stream:?} outlasts a ban in {hook}"));
            }
        });
        streams.into_iter().for_each(Stream::abort);
    }
}

fn a_ban_made_while_the_agent_is_down_holds(lab: &Lab) {
    let dials = entrances(lab, &balancers(lab), &FAMILIES);
    dials.iter().for_each(|dial| dial.tcp().close());
    lab.proxy(&lab.n1).kill();
    for hook in [RAW, FORWARD] {
        let _ban = ban(lab, hook, "drop");
        assert_banned(lab, &dials, hook);
    }
    lab.proxy(&lab.n1).restart();
}

fn a_rate_limit_counts_every_connection_and_datagram(lab: &Lab) {
    const LIMIT: &str = "limit rate over 1/hour burst 5 packets drop";
    let answered = |ask: &dyn Fn() -> Outcome| (0..20).take_while(|_| ask().is_answered()).count();
    let services = balancers(lab);
    for hook in [RAW, FORWARD] {
        for (index, web) in services.iter().enumerate() {
            let dial = lab.outside.dial(web.node_port(&lab.n1, V4));
            let limit = |test| lab.n1.firewall(hook, &[&format!("ip saddr {} {test} {LIMIT}", lab.outside.ip(V4))]);
            let _syns = limit("tcp flags syn");
            assert_eq!(answered(&|| dial.outcome()), 5, "connections from {dial}, in {hook}");
            let _datagrams = limit("meta l4proto udp");
            // DSR shows the entry node's firewall only some datagrams of a flow that it sends on.
            let shared = (index < 3).then(|| dial.udp());
            let ask = || shared.as_ref().unwrap_or(&dial.udp()).outcome(UdpFlow::SMALLEST);
            assert_eq!(answered(&ask), 5, "datagrams from {dial}, in {hook}");
        }
    }
}

fn rules_that_kube_proxy_gets_ahead_of_stop_nobody(lab: &Lab) {
    let dials = entrances(lab, &balancers(lab), &FAMILIES);
    let frontends = format!("th dport {{ {SERVICE_PORT}, 30000-32767 }} drop");
    let _after = [AFTER_DNAT, FORWARD, "filter hook input priority 0"].map(|hook| ban(lab, hook, &frontends));
    let _before = ban(lab, RAW, &format!("th dport {BACKEND_PORT} drop"));
    for dial in dials {
        dial.tcp().echo(1 << 16);
        dial.udp().ask();
    }
}
