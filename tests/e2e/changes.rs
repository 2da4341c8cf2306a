//! Open flows while time passes, and while the network changes under them.

use std::{io::ErrorKind, net::SocketAddr, thread, time::Duration};

use shunt_lab::*;

use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    let brief = json!({"conntrack": {"tcpEstablishedTimeout": "3s", "udpTimeout": "3s", "udpStreamTimeout": "3s"}});
    let all = [
        scenario!(idle_flows_end_at_the_configured_timeouts).config(brief).shunt_only(),
        scenario!(a_udp_flow_gives_up_a_source_address_that_is_gone),
        scenario!(replies_do_not_go_to_a_dead_routers_mac),
        scenario!(a_connection_is_reset_when_its_address_moves),
    ];
    all.map(|scenario| scenario.once().also_direct()).into()
}

fn idle_flows_end_at_the_configured_timeouts(lab: &Lab) {
    let [snat, dsr] =
        ["snat", "dsr"].map(|how| lab.service(&[&lab.a2]).load_balancer(&lab.n1).annotate("forwarding", how).create());
    wait_for_dsr(lab.outside.dial(dsr.load_balancer(V4)));
    let paths = [snat.load_balancer(V4), snat.load_balancer(V6), dsr.load_balancer(V4)].map(|to| lab.outside.dial(to));
    let [busy, idle] = [(); 2].map(|()| paths.map(|dial| (dial.tcp(), dial.udp())));
    let listed = |flows: &[(Stream, UdpFlow); 3]| {
        let listing = lab.proxy(&lab.n1).cli("flows -o json").success();
        let clients = paths.iter().zip(flows).flat_map(|(dial, (stream, flow))| {
            let ip = lab.outside.ip(Family::of(dial.to.ip()));
            [stream.socket.local_addr(), flow.socket.local_addr()].map(|own| SocketAddr::new(ip, own.unwrap().port()))
        });
        clients.filter(|client| listing.contains(&format!("\"{client}\""))).count()
    };
    without_a_failure(busy.iter().flat_map(|(stream, flow)| [stream.probe(), flow.probe()]).collect(), || {
        for (stream, flow) in &idle {
            stream.echo(100);
            (0..2).for_each(|_| drop(flow.ask()));
        }
        assert_eq!(listed(&idle), 6);
        // The shortest default is 30 seconds.
        thread::sleep(Duration::from_secs(8));
        assert_eq!([listed(&idle), listed(&busy)], [0, 6]);
    });
    // shunt's conntrack honours an expired flow until it has removed it. Either way, the client does not hang.
    for (stream, _) in &idle[..2] {
        let outcome = stream.try_echo(100).map_err(|error| error.kind());
        assert!(matches!(outcome, Ok(()) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
    }
}

fn a_udp_flow_gives_up_a_source_address_that_is_gone(lab: &Lab) {
    let (old, _link) = second_link(lab, "", "eth1");
    let (far, new) = (Addresses::new("172.16.1.1", "fd00:16:1::1"), old.plus(1));
    let _backend = lab.router.serve_at("far", &FAMILIES.map(|family| SocketAddr::new(far.of(family), BACKEND_PORT)));
    let dns = lab.service(&[&Endpoint::new("far", far, None)]).node_port().create();
    let flows = FAMILIES.map(|family| lab.outside.dial(dns.node_port(&lab.n1, family)).impatient().udp());
    let come_from = |source: Addresses| {
        for (flow, family) in flows.iter().zip(FAMILIES) {
            wait_eq("the flow's source", Some(source.of(family)), || flow.try_ask().ok().map(|seen| seen.client.ip()));
        }
    };
    come_from(old);
    lab.n1.sysctl(&["ipv4/conf/eth1/promote_secondaries=1"]);
    lab.n1.run(&format!(
        "ip addr add {}/24 dev eth1; ip addr add {}/64 dev eth1 nodad; ip addr del {}/24 dev eth1; ip addr del {}/64 dev eth1",
        new.v4, new.v6, old.v4, old.v6
    ));
    come_from(new);
}

/// The clients come by a link that the default route does not use, so no neighbour entry tells the node of the change.
fn replies_do_not_go_to_a_dead_routers_mac(lab: &Lab) {
    let (second, _link) = second_link(lab, "", "eth1");
    let mut paths = Vec::new();
    for backend in [&lab.a1, &lab.a2] {
        let port = lab.service(&[backend]).node_port().create().node_port_number();
        for dial in FAMILIES.map(|family| lab.outside.dial((second.of(family), port).into())) {
            dial.becomes(&*backend.name);
            paths.push(dial);
        }
    }
    let flows = Flows::open(&paths);
    let mut probes = flows.probes();
    for standby in ["02:00:00:00:88:02", "02:00:00:00:88:03"] {
        lab.router.run(&format!("ip link set second address {standby}"));
        probes.iter_mut().for_each(|probe| probe().unwrap());
    }
}

/// The new node cannot carry the connection on, and the client must not be left waiting.
fn a_connection_is_reset_when_its_address_moves(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).create();
    let streams = FAMILIES.map(|family| lab.outside.dial(web.load_balancer(family)).tcp());
    web.enter_at(&lab.n3);
    for stream in &streams {
        assert_eq!(stream.try_echo(100).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    }
}
