//! What conntrack's other users see of a Service's flows: monitors, helpers and NetworkPolicy.

use std::net::{SocketAddr, UdpSocket};

use shunt_lab::{packet::addressed_to, socket2::Type, *};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_sweep_tells_conntrack_zones_apart).shunt_only().once(),
        scenario!(the_kernels_conntrack_shows_the_translation).once(),
        scenario!(a_helper_follows_a_tftp_transfer),
        scenario!(a_policy_sees_a_pod_as_its_node_at_outside_frontends),
        scenario!(a_policy_judges_a_pod_that_calls_itself),
    ]
}

fn the_kernels_conntrack_shows_the_translation(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2] {
        let web = lab.service(&[backend]).node_port().create();
        for dial in packet_paths(lab, &web) {
            let (family, _stream, flow) = (Family::of(dial.to.ip()), dial.tcp(), dial.udp());
            flow.ask();
            for protocol in ["tcp", "udp"] {
                let listed = lab.n1.run(&format!(
                    "conntrack -L -f {} -p {protocol} --orig-dst {} --orig-port-dst {} --reply-src {}",
                    family.pick("ipv4", "ipv6"),
                    dial.to.ip(),
                    dial.to.port(),
                    backend.ip(family)
                ));
                assert!(listed.lines().any(|line| !line.contains("UNREPLIED")), "{protocol} from {dial}: {listed}");
            }
        }
    }
}

/// A TFTP server answers from a new port.
fn a_helper_follows_a_tftp_transfer(lab: &Lab) {
    const PORT: u16 = 6969;
    let _helper = lab.n1.temporarily(
        &format!(
            "nft 'add table inet tftp; add ct helper inet tftp h {{ type \"tftp\" protocol udp; }}
                  add chain inet tftp in {{ type filter hook prerouting priority 0; }}
                  add rule inet tftp in udp dport {PORT} ct helper set \"h\"'"
        ),
        "nft delete table inet tftp",
    );
    let tftp = lab.service(&[&lab.a1]).protocols(&["UDP"]).target_port(PORT).load_balancer(&lab.n1).external_local();
    let tftp = tftp.create();
    for family in FAMILIES {
        let (frontend, own) = (tftp.load_balancer(family), |port| SocketAddr::new(lab.a1.ip(family), port));
        let bound = |port| UdpSocket::from(lab.a1.dial(frontend).from(own(port)).socket(Type::DGRAM).unwrap());
        let (server, sender, client) = (bound(PORT), bound(0), lab.outside.dial(frontend).udp().socket);
        client.send_to(b"\0\x01boot\0octet\0", frontend).unwrap();
        let (_, peer) = server.recv_from(&mut [0; 64]).expect("the request");
        sender.send_to(b"\0\x03\0\x01data", peer).unwrap();
        let (_, source) = client.recv_from(&mut [0; 64]).expect("the data");
        assert_eq!(source.ip(), frontend.ip());
        client.send_to(b"\0\x04\0\x01", source).unwrap();
        sender.recv_from(&mut [0; 64]).expect("the acknowledgement");
    }
}

/// So an ipBlock of the nodes admits all of a load balancer's clients.
fn a_policy_sees_a_pod_as_its_node_at_outside_frontends(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2] {
        let web = lab.service(&[backend]).load_balancer(&lab.n1).create();
        for client in [&lab.client, &lab.vm] {
            web.external_frontends(&lab.n1).into_iter().for_each(|to| assert_masqueraded(client.dial(to), &lab.n1));
            FAMILIES.into_iter().for_each(|family| assert_source_kept(client.dial(web.cluster_ip(family))));
        }
    }
    let local = lab.service(&[&lab.a2]).load_balancer(&lab.n1).external_local().create();
    FAMILIES.into_iter().for_each(|family| assert_source_kept(lab.client.dial(local.load_balancer(family))));
}

fn a_policy_judges_a_pod_that_calls_itself(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).create();
    for family in FAMILIES {
        let dial = lab.a1.dial(web.cluster_ip(family));
        assert_masqueraded(dial, &lab.n1);
        let _policy =
            lab.n1.firewall("filter hook forward priority 0", &[&format!("{} drop", addressed_to(lab.a1.ip(family)))]);
        assert_eq!(dial.outcome(), Outcome::Dropped);
        assert_eq!(dial.connected_udp().outcome(UdpFlow::SMALLEST), Outcome::Dropped);
    }
}

fn a_sweep_tells_conntrack_zones_apart(lab: &Lab) {
    let [tracked_twice, in_a_zone] = [(); 2].map(|()| lab.service(&[&lab.a2]).create());
    let (to, zoned) = (tracked_twice.cluster_ip(V4), in_a_zone.cluster_ip(V4));
    let client = lab.client.dial(to).udp().ask().client;
    let tuple = format!("-p udp -s {} -d {} --sport {} --dport {}", client.ip(), to.ip(), client.port(), to.port());
    // As Open vSwitch tracks it, before the node translates it.
    lab.n1.run(&format!("conntrack -I {tuple} --zone 9 --timeout 100"));
    let zone = |field, ip| format!("ip {field} {ip} ct zone set 7");
    let rules = [zone("daddr", zoned.ip()), zone("saddr", lab.a2.ip(V4)), zone("saddr", lab.a3.ip(V4))];
    let _zones = lab.n1.firewall(
        "filter hook prerouting priority raw",
        &rules.map(|rule| format!("meta l4proto udp {rule}")).each_ref().map(String::as_str),
    );
    let flow = lab.client.dial(zoned).udp();
    assert_eq!(flow.ask().backend, "a2");
    in_a_zone.set_backends(&[&lab.a3]);
    flow.moves_to("a3");
    assert_eq!(lab.n1.run(&format!("conntrack -L {tuple}")).lines().count(), 2, "the sweep has ended a sound flow");
}
