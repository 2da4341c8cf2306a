//! shunt's nftables table among administrators and other programs.

use std::time::{Duration, Instant};

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_flushed_ruleset_is_repaired_at_once).bare().once(),
        scenario!(a_saved_ruleset_can_be_loaded).bare().once(),
        scenario!(a_foreign_priority_translates_nothing).bare(),
    ]
}

/// They notice only what the kernel tells them of.
fn start(lab: &Lab) -> [Proxy; 3] {
    lab.start_everywhere(&ProxySpec::shunt().flags("--check-interval 1h"))
}

/// Sorted, since a set lists its elements in any order.
fn words_of_table(node: &Node) -> Vec<String> {
    let listing = node.run("nft list table inet shunt-default");
    let mut words =
        Vec::from_iter(listing.split([' ', '\t', '\n', ',']).filter(|word| !word.is_empty()).map(String::from));
    words.sort();
    words
}

fn a_flushed_ruleset_is_repaired_at_once(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).submit();
    let dsr = lab.service(&[&lab.a2]).node_port().annotate("forwarding", "dsr").submit();
    let (agents, paths) = (start(lab), every_path(lab, &web));
    let cni = lab.n1.run("nft list table inet cni");
    let flush = format!("nft -f - <<'END'\nflush ruleset\n{cni}END");
    let whole = words_of_table(&lab.n1);
    for damage in [&flush, "nft delete table inet shunt-default", "nft flush table inet shunt-default"] {
        let streams: Vec<_> = paths.iter().map(|path| path.tcp()).collect();
        lab.n1.run(damage);
        let began = Instant::now();
        wait_until("the repair", || lab.n1.run("nft list ruleset").contains("dnat ip"));
        assert!(began.elapsed() < Duration::from_secs(3), "{:?} to repair after {damage}", began.elapsed());
        // The sets are filled after the rules are back.
        wait_eq("the table", whole.clone(), || words_of_table(&lab.n1));
        paths.iter().for_each(|path| path.reaches(&["a2"]));
        streams.iter().for_each(|stream| stream.echo(100));
        assert_source_kept(lab.outside.dial(dsr.node_port(&lab.n1, V4)));
    }
    agents[0].remove();
    assert!(!lab.n1.run("nft list tables").contains("shunt"), "cleanup left the table");
}

/// As `nft list ruleset > /etc/nftables.conf` and a reload do. One rule that nft cannot read back would cost the node
/// its whole firewall.
fn a_saved_ruleset_can_be_loaded(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).submit();
    let dsr = lab.service(&[&lab.a2]).node_port().annotate("forwarding", "dsr").submit();
    let guarded = lab.service(&[&lab.a2]).load_balancer(&lab.n1).source_ranges(&["10.0.0.0/8", "fd00::/8"]).submit();
    let empty = lab.service(&[]).node_port().submit();
    let (agents, paths) = (start(lab), every_path(lab, &web));
    let works = |backends: &[&str]| {
        paths.iter().for_each(|path| path.reaches(backends));
        for family in FAMILIES {
            assert_source_kept(lab.outside.dial(dsr.node_port(&lab.n1, family)));
            assert_eq!(lab.outside.dial(guarded.load_balancer(family)).outcome(), Outcome::Dropped);
            lab.outside.dial(empty.node_port(&lab.n1, family)).is_refused();
        }
    };
    works(&["a1", "a2"]);
    let file = lab.n1.dir().join("nftables.conf");
    lab.n1.run(&format!("(echo flush ruleset; nft list ruleset) > {}", file.display()));
    let reload = || lab.n1.run(&format!("nft -f {}", file.display()));
    agents[0].kill();
    reload();
    works(&["a1", "a2"]);

    agents[0].restart();
    web.submit(|web| web.backends(&[&lab.b2]));
    lab.settle_for(&agents);
    // What was saved is now out of date.
    reload();
    paths.iter().for_each(|path| path.becomes("b2"));
    works(&["b2"]);
}

/// Traffic shaping sets priorities too, by a rule or on a socket.
fn a_foreign_priority_translates_nothing(lab: &Lab) {
    lab.service(&[&lab.a3]).node_port().annotate("forwarding", "dsr").submit();
    let _agents = start(lab);
    assert!(lab.n1.run("nft list table inet shunt-default").contains("d000:4"), "backends have other numbers now");
    // The first backends: plain, masqueraded and for DSR. Then other values of `Directive`, and an ordinary class.
    // Only `Directive::DROP` holds for any destination, since a decapsulated packet may name no frontend.
    let backends = (400..404).flat_map(|id| ["d000", "d100", "d800"].map(|flags| format!("{flags}:{id}")));
    for priority in backends.chain(["d000:1", "d000:210", "d200:400", "1:10"].map(String::from)) {
        let rule = format!("th dport {BACKEND_PORT} meta priority set {priority}");
        let _rules =
            ["prerouting", "output"].map(|hook| lab.n1.firewall(&format!("filter hook {hook} priority raw"), &[&rule]));
        for (client, server) in [(&lab.vm, &lab.b2), (&*lab.n1, &*lab.n2), (&lab.outside, &*lab.n1)] {
            for family in FAMILIES {
                let dial = client.dial(server.address(family));
                let replies = [dial.try_tcp().map(|stream| stream.reply), dial.udp().try_ask()];
                let seen = replies.map(|reply| reply.map(|reply| (reply.backend, reply.client.ip())).ok());
                assert_eq!(
                    seen.to_vec(),
                    vec![Some((server.name.clone(), client.ip(family))); 2],
                    "{dial} with {rule}"
                );
            }
        }
    }
}
