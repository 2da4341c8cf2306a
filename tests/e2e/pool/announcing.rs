//! Which node answers for an address.

use std::time::Instant;

use shunt_lab::*;

use super::*;
use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(one_node_answers_through_restarts_and_an_api_outage),
        scenario!(an_address_follows_a_local_backend_and_the_exclusion_label).once(),
        scenario!(dsr_connections_survive_the_death_of_the_announcing_node).once(),
        scenario!(another_machines_address_is_reported_and_then_taken_over).once(),
        scenario!(a_bridge_answers_by_its_port).once(),
    ]
}

/// Another machine in the nodes' subnet.
fn join_fabric(lab: &Lab, name: &str, v4: &str, v6: &str) -> Host {
    let host = Host::new(name, Addresses::new(v4, v6), None);
    lab.router.run(&format!("ip link add to-{name} master fabric up type veth peer name eth0 netns {name}"));
    host.run(&format!("ip link set eth0 up; ip addr add {v4}/24 dev eth0; ip addr add {v6}/64 dev eth0 nodad"));
    host
}

fn one_node_answers_through_restarts_and_an_api_outage(lab: &Lab) {
    let (agents, _permissions) = start(lab, POOL);
    let ranges = ["198.51.100.0/24", "2001:db8:100::/64", "192.0.2.0/24", "2001:db8:2::/64"];
    let web = lab.service(&[&lab.a2]).pending().source_ranges(&ranges).submit();
    let dials = served(lab, &web);
    let before = dials.map(|dial| vec![announcer(lab, dial).name.clone()]);
    let owner = &agents[announcer(lab, dials[0]).number as usize - 1];
    // The router carries the probes, so it cannot be the one to ask.
    let asker = join_fabric(lab, "asker", "192.0.2.199", "2001:db8:2::199");
    let owners = || dials.map(|dial| answerers_to(lab, &asker, "eth0", dial.to.ip()));
    wait_eq("the asker to be answered", before.clone(), owners);
    for dial in dials {
        // Its own kernel must be answered too.
        announcer(lab, dial).reaches(dial.to, &["a2"]);
    }
    for agent in &agents {
        let expected = format!("{} is announced by {}", dials[0].to.ip(), before[0][0]);
        wait_until("`explain` to name the node", || {
            agent.cli(&format!("explain {}", dials[0].to)).stdout.contains(&expected)
        });
    }
    let outlasts_a_takeover = || {
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(3) {
            assert_eq!(owners(), before);
        }
    };
    undisturbed(&dials, || {
        owner.kill();
        outlasts_a_takeover();
        agents.iter().for_each(Proxy::restart);
        lab.api().stop();
        outlasts_a_takeover();
        lab.api().start();
    });
    assert_eq!(owners(), before);
    lab.router.run("ip link del to-asker");
    agents.iter().for_each(Proxy::remove);
    assert!(lab.nodes().iter().all(|node| !node.run("ip -6 address").contains("autojoin")));
}

fn an_address_follows_a_local_backend_and_the_exclusion_label(lab: &Lab) {
    let (agents, _permissions) = start(lab, POOL);
    let web = lab.service(&[&lab.a1]).pending().external_local().submit();
    let dials = served(lab, &web);
    let is_at = |node: &Node| {
        dials.iter().for_each(|dial| wait_eq("the announcer", [&*node.name], || answerers(lab, dial.to.ip())))
    };
    is_at(&lab.n1);
    assert_source_kept(dials[0]);
    // The programs of a node with no agent must let go too.
    wait_until("n2 to know the announcer", || status(&agents[1])["loadBalancer"]["addresses"][1]["node"] == "n1");
    agents[0].kill();
    web.submit(|web| web.backends(&[&lab.a2]));
    dials.iter().for_each(|dial| dial.becomes("a2"));
    is_at(&lab.n2);

    web.submit(|web| web.backends(&[&lab.a2, &lab.a3]));
    let mut excluded = lab.n2.object();
    excluded["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"] = "".into();
    lab.store.put(&excluded);
    is_at(&lab.n3);
    web.submit(|web| web.backends(&[]));
    dials.iter().for_each(|dial| wait_eq("nobody to answer", 0, || answerers(lab, dial.to.ip()).len()));
}

fn dsr_connections_survive_the_death_of_the_announcing_node(lab: &Lab) {
    let (_agents, _permissions) = start(lab, POOL);
    let web = lab.service(&[&lab.a1]).pending().annotate("forwarding", "dsr").annotate("algorithm", "maglev").submit();
    for dial in served(lab, &web) {
        let dead = announcer(lab, dial);
        let backend = if dead.name == "n1" { &lab.a2 } else { &lab.a1 };
        web.submit(|web| web.backends(&[backend]));
        dial.becomes(&*backend.name);
        wait_for_dsr(dial);
        let (streams, port) = ([(); 4].map(|()| dial.tcp()), &dead.peer_device);
        let death = lab
            .router
            .temporarily(&format!("ip link set {port} nomaster"), &format!("ip link set {port} master fabric"));
        streams.iter().for_each(|stream| stream.echo(1000));
        drop(death);
        // The node that has come back is told to let go.
        served(lab, &web);
        streams.iter().for_each(|stream| stream.echo(1000));
    }
}

/// A host stands in for MetalLB's speaker, whose controller has written the status.
fn another_machines_address_is_reported_and_then_taken_over(lab: &Lab) {
    let holder = join_fabric(lab, "speaker", "192.0.2.201", "2001:db8:2::201");
    let web = lab.service(&[&lab.a2]).pending().submit();
    let written = json!({"status": {"loadBalancer": {"ingress": [{"ip": holder.ip(V4)}, {"ip": holder.ip(V6)}]}}});
    lab.api().call("PATCH", &format!("{}/status", path_of(&web)), Some(&written));
    let (agents, _permissions) = start(lab, POOL);
    let mac = holder.run("ip -brief link show eth0").split_whitespace().nth(2).unwrap().to_owned();
    assert!(event(lab, &web, "AddressInUse").contains(&mac));
    for family in FAMILIES {
        let complaint = format!("with the MAC {mac}, answers for {}", holder.ip(family));
        wait_until("`doctor` to name it", || agents[0].cli("doctor").stdout.contains(&complaint));
        assert_eq!(answerers(lab, holder.ip(family)), [&*mac]);
    }
    holder.run("ip addr flush dev eth0");
    served(lab, &web);
    gets(lab, &web, "192.0.2.201 2001:db8:2::201");
    wait_eq("no problem", json!([]), || status(&agents[0])["problems"].take());
}

fn a_bridge_answers_by_its_port(lab: &Lab) {
    let Addresses { v4, v6 } = lab.n3.addresses;
    let move_uplink = |from: &str, to: &str| {
        format!(
            "for v in 4 6; do ip -$v route show dev {from} | sed -n '/via/s/ linkdown//;/via/p' > /run/lab/routes$v; done
             ip addr flush dev {from} scope global; ip addr add {v4}/24 dev {to}; ip addr add {v6}/64 dev {to} nodad
             for v in 4 6; do while read -r route; do ip -$v route replace $route dev {to}; done < /run/lab/routes$v; done"
        )
    };
    let _bridge = lab.n3.temporarily(
        &format!(
            "ip link add uplink up type bridge; ip link set eth0 master uplink; {}",
            move_uplink("eth0", "uplink")
        ),
        &format!("ip link set eth0 nomaster; {}; ip link del uplink", move_uplink("uplink", "eth0")),
    );
    let (agents, _permissions) = start(lab, POOL);
    let web = lab.service(&[&lab.a3]).pending().external_local().submit();
    for dial in served(lab, &web) {
        assert_eq!(announcer(lab, dial).name, "n3");
        dial.reaches(&["a3"]);
        assert_eq!(lab.n3.dial(dial.to).connected_udp().ask().backend, "a3");
    }
    wait_eq("the device", "uplink", || status(&agents[2])["loadBalancer"]["addresses"][0]["device"].clone());
}
