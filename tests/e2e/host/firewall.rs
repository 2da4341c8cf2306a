//! A firewall that admits Service traffic only by `ct status dnat`, as firewalld does.

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(translated_traffic_is_admitted),
        scenario!(translated_traffic_is_admitted_through_the_stack)
            .flags("--routing stack --socket-lb off")
            .also_offloaded(),
    ]
}

/// Trusts pods and nodes, as installers advise.
fn firewalld(node: &Node) -> [Undo; 2] {
    let [pods4, pods6] = POD_CIDRS;
    let trusted =
        format!("ip saddr {{ {pods4}, 192.0.2.0/24 }} accept\nip6 saddr {{ {pods6}, 2001:db8:2::/64 }} accept");
    let rules = [
        "ct state established,related accept",
        "ct status dnat accept",
        "iif lo accept",
        "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept",
        &trusted,
        "reject with icmpx admin-prohibited",
    ];
    ["input", "forward"].map(|hook| node.firewall(&format!("filter hook {hook} priority 10"), &rules))
}

fn translated_traffic_is_admitted(lab: &Lab) {
    let old = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).create();
    let flows = Flows::open(&every_path(lab, &old));
    let _firewalls = without_a_failure(flows.probes(), || [&lab.n1, &lab.n2].map(firewalld));
    assert!(!lab.outside.dial(lab.n1.address(V4)).outcome().is_answered(), "the firewall is open");
    for backend in [&lab.a1, &lab.a2, &lab.n1, &lab.n2] {
        assert_served(lab, &[&lab.client, &lab.vm], backend, &FAMILIES);
    }

    let web = lab.service(&[&lab.a1]).node_port().create();
    let (stream, flow) =
        (lab.outside.dial(web.node_port(&lab.n1, V4)).tcp(), lab.outside.dial(web.node_port(&lab.n1, V4)).udp());
    let listed = lab.proxy(&lab.n1).cli(&format!("flows default/{}", web.name)).success();
    assert!(listed.contains(&lab.a1.address(V4).to_string()), "the backend's own port is shown: {listed}");
    flow.ask();
    web.set_backends(&[&lab.n1]);
    flow.moves_to("n1");
    stream.echo(100);
}

fn translated_traffic_is_admitted_through_the_stack(lab: &Lab) {
    translated_traffic_is_admitted(lab);
}
