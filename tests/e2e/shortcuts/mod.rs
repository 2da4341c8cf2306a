//! Busy flows skip the stack by what it did to their earlier packets. Nothing but their speed may show that.

mod connections;
mod differential;
mod obstacles;

use std::{
    thread,
    time::{Duration, Instant},
};

use shunt_lab::*;

use crate::support::*;

/// Twice as long as a shortcut lasts.
const LAPSE: Duration = Duration::from_millis(200);

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(busy_flows_take_them_on_both_nodes_and_others_do_not).also_offloaded().also_in_the_vm(),
        scenario!(a_ban_cuts_a_busy_flow_even_with_no_agent),
        scenario!(a_flow_with_no_answer_meets_every_rule).once(),
        scenario!(a_bridge_that_floods_teaches_no_wrong_port).on(Wiring::OVERLAY),
        scenario!(a_mark_that_the_firewall_gives_is_kept).once(),
    ];
    let all = all.into_iter().chain(connections::scenarios()).chain(obstacles::scenarios());
    all.chain(differential::scenarios()).map(Scenario::shunt_only).collect()
}

fn taken(agent: &Proxy) -> f64 {
    agent.metric("shunt_shortcut_packets_total")
}

/// How many of the 120 packets of 60 exchanges have taken a shortcut on this agent's node.
fn taken_in_a_burst(agent: &Proxy, exchange: impl Fn()) -> f64 {
    let before = taken(agent);
    (0..60).for_each(|_| exchange());
    taken(agent) - before
}

/// Repeats the exchange until both its directions take shortcuts.
#[track_caller]
fn warm(agent: &Proxy, exchange: impl Fn()) {
    wait_for("a flow to take shortcuts", || {
        let (began, taken) = (Instant::now(), taken_in_a_burst(agent, &exchange));
        // A shortcut lapses too soon for a very slow machine, so the error has the pace.
        if taken > 90.0 { Ok(()) } else { Err(format!("{taken} of 120 packets, in {:.0?}", began.elapsed())) }
    });
}

#[track_caller]
fn assert_takes_none(agent: &Proxy, exchange: impl Fn()) {
    thread::sleep(LAPSE);
    assert_eq!([(); 4].map(|()| taken_in_a_burst(agent, &exchange)), [0.0; 4]);
}

fn busy_flows_take_them_on_both_nodes_and_others_do_not(lab: &Lab) {
    let [n1, n2] = [&lab.n1, &lab.n2].map(|node| lab.proxy(node));
    let [near, far] = [&lab.a1, &lab.a2].map(|pod| lab.service(&[pod]).node_port().create());
    for family in FAMILIES {
        let paths = [
            (lab.client.dial(near.cluster_ip(family)), vec![n1]),
            (lab.client.dial(far.cluster_ip(family)), vec![n1, n2]),
            (lab.vm.dial(far.cluster_ip(family)), vec![n1, n2]),
            (lab.outside.dial(near.node_port(&lab.n1, family)), vec![n1]),
            (lab.outside.dial(far.node_port(&lab.n1, family)), vec![n1, n2]),
        ];
        for (dial, agents) in paths {
            let (stream, flow) = (dial.tcp(), dial.udp());
            let first = flow.ask();
            for agent in agents {
                warm(agent, || stream.echo(100));
                warm(agent, || assert_eq!(flow.ask(), first));
            }
            stream.echo(1 << 20);
            stream.close();
        }
    }
    let by_itself = lab.n2.pod("unlisted");
    let stream = lab.client.dial((by_itself.ip(V4), 8080).into()).tcp();
    assert_takes_none(n1, || stream.echo(100));
    assert_eq!(status(n1)["shortcuts"]["enabled"], true);
}

fn a_ban_cuts_a_busy_flow_even_with_no_agent(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1]).node_port().create());
    for (family, is_agent_down) in [(V6, false), (V4, true)] {
        let flow = lab.outside.dial(web.node_port(&lab.n1, family)).udp();
        warm(agent, || drop(flow.ask()));
        if is_agent_down {
            agent.kill();
        }
        let outcome = thread::scope(|scope| {
            let busy = scope.spawn(|| {
                let last = || flow.outcome(UdpFlow::SMALLEST);
                std::iter::repeat_with(last).take(200_000).find(|outcome| !outcome.is_answered())
            });
            let _ban = lab.n1.firewall("filter hook forward priority -5", &["th dport 8080 drop"]);
            thread::sleep(LAPSE);
            let arrived = lab.a1.count("input", "udp dport 8080");
            (busy.join().unwrap(), flow.outcome(UdpFlow::SMALLEST), arrived.packets())
        });
        assert_eq!(outcome, (Some(Outcome::Dropped), Outcome::Dropped, 0));
    }
    agent.restart();
}

fn a_flow_with_no_answer_meets_every_rule(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).node_port().create();
    let _deaf = lab.a1.firewall("filter hook input priority 0", &["udp dport 8080 drop"]);
    let (to, seen) = (web.node_port(&lab.n1, V4), lab.n1.count("forward", "udp dport 8080 ct state new"));
    let flow = lab.outside.dial(to).udp();
    for _ in 0..300 {
        flow.socket.send_to(b"anyone?", to).unwrap();
        thread::sleep(Duration::from_millis(1));
    }
    wait_eq("the datagrams in the firewall", 300, || seen.packets());
}

fn a_bridge_that_floods_teaches_no_wrong_port(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1]).node_port().create());
    let (port, flow) = (&lab.a1.peer_device, lab.outside.dial(web.node_port(&lab.n1, V4)).udp());
    warm(agent, || drop(flow.ask()));
    // The packet itself goes to the oldest port, and the others get copies.
    let switch = |state| format!("bridge link set dev {port} learning {state}");
    let forget = format!("{}; ip link set {port} type bridge_slave fdb_flush", switch("off"));
    let _forgotten = lab.n1.temporarily(&forget, &switch("on"));
    let flooded = || lab.n1.try_run(&format!("ip -j -s link show {}", lab.client.peer_device)).json();
    let count = || flooded()[0]["stats64"]["tx"]["packets"].as_u64().unwrap();
    let before = count();
    (0..500).for_each(|_| assert_eq!(flow.outcome(UdpFlow::SMALLEST), "a1"));
    assert!(count() > before, "the bridge did not flood");
}

fn a_mark_that_the_firewall_gives_is_kept(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.n2]).node_port().create());
    let _marking =
        lab.n1.firewall("filter hook forward priority 0", &["udp dport 8080 meta mark set meta mark | 0x70"]);
    let _dropping = lab.n1.temporarily(
        "nft 'add table netdev marks; add chain netdev marks out { type filter hook egress device eth0 priority 0; }
              add rule netdev marks out udp dport 8080 meta mark != 0x70 drop'",
        "nft delete table netdev marks",
    );
    let flow = lab.outside.dial(web.node_port(&lab.n1, V4)).udp();
    warm(agent, || assert_eq!(flow.outcome(UdpFlow::SMALLEST), "n2"));
}
