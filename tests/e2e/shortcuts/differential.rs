//! `--routing auto` against `stack`: busy flows must fare alike through the same random changes to their node.

use std::{collections::BTreeMap, thread, time::Duration};

use shunt_lab::*;

use super::{LAPSE, taken};
use crate::support::*;

/// Fits everywhere, and is too large for [`narrow_hop`].
const SIZES: [usize; 2] = [UdpFlow::SMALLEST, 1350];

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(busy_flows_fare_alike_with_and_without_them).bare()]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    BanBeforeNat,
    BanAfterNat,
    BanReplies,
    Blackhole,
    WrongNeighbour,
    NarrowRoute,
    NarrowDevice,
    /// The near Service's pod makes way for another.
    NewPod,
}

use Change::*;

const CHANGES: [Change; 8] =
    [BanBeforeNat, BanAfterNat, BanReplies, Blackhole, WrongNeighbour, NarrowRoute, NarrowDevice, NewPod];

/// What one flow has seen after one change: for each size, who answered and what the backend received.
type Fate = (String, [Option<String>; 2]);

fn busy_flows_fare_alike_with_and_without_them(lab: &Lab) {
    let seed = setting("LAB_SEED", 1);
    let [auto, stack] = ["auto", "stack"].map(|routing| {
        let agents = lab.start_everywhere(&ProxySpec::shunt().flags(&format!("--routing {routing} --failover=false")));
        let story = play(lab, &agents, seed);
        assert_eq!(taken(&agents[0]) > 1000.0, routing == "auto");
        agents.iter().for_each(Proxy::remove);
        lab.forget_connections();
        lab.forget_path_mtus();
        story
    });
    for (with, without) in auto.iter().zip(&stack) {
        assert_eq!(with, without, "with LAB_SEED={seed}");
    }
    let answers = || stack.iter().flat_map(|(_, fates)| fates).flat_map(|(_, answers)| answers);
    assert!(answers().any(Option::is_some) && answers().any(Option::is_none));
}

/// Each step makes or undoes one change. Returns the changes in force after each, and each flow's fate.
fn play(lab: &Lab, agents: &[Proxy], seed: u64) -> Vec<(Vec<Change>, Vec<Fate>)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let [near, far] = [&lab.a1, &lab.a2].map(|pod| lab.service(&[pod]).node_port().create());
    lab.settle_for(agents);
    let mut flows = Vec::new();
    for (family, (name, service)) in FAMILIES.into_iter().flat_map(|of| [(of, ("near", &near)), (of, ("far", &far))]) {
        let paths = [lab.client.dial(service.cluster_ip(family)), lab.outside.dial(service.node_port(&lab.n1, family))];
        flows.extend(paths.map(|dial| (format!("{} to {name}, {family:?}", dial.host.name), dial.udp())));
    }
    let (mut in_force, mut newcomer) = (BTreeMap::<Change, Vec<Undo>>::new(), None);
    let mut steps = [CHANGES; 2].concat();
    random.shuffle(&mut steps);
    let step = |change| {
        // The flows are busy up to the change, so they meet it with their shortcuts.
        keep_busy(&flows, || {
            let was_in_force = in_force.remove(&change).is_some();
            if change == NewPod {
                let pod = (!was_in_force).then(|| lab.n1.pod("newcomer"));
                near.set_backends(&[pod.as_ref().unwrap_or(&lab.a1)]);
                // The agent ends the old pod's flows in its own time.
                let old = std::mem::replace(&mut newcomer, pod);
                let list = |family| {
                    let ip = old.as_ref().unwrap_or(&lab.a1).ip(family);
                    lab.n1.run(&format!("conntrack -L -p udp --dst-nat --reply-src {ip} 2> /dev/null"))
                };
                wait_eq("the old pod's flows", ["", ""], || FAMILIES.map(list));
            }
            if !was_in_force {
                in_force.insert(change, make(lab, change, random.choice(FAMILIES).unwrap()));
            }
            thread::sleep(2 * LAPSE);
        });
        let fates = thread::scope(|scope| {
            let asking =
                Vec::from_iter(flows.iter().map(|(name, flow)| scope.spawn(move || (name.clone(), fate(flow)))));
            asking.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        (in_force.keys().copied().collect(), fates)
    };
    steps.into_iter().map(step).collect()
}

/// Sends at a steady pace, whether or not answers come.
fn keep_busy(flows: &[(String, UdpFlow)], work: impl FnOnce()) {
    let send = move || {
        for (nth, (_, flow)) in flows.iter().cycle().take(flows.len() * 4).enumerate() {
            flow.send_and_forget(SIZES[nth / flows.len() % 2]);
        }
        Ok(())
    };
    without_a_failure(vec![Box::new(send)], || {
        thread::sleep(Duration::from_millis(300));
        work();
    });
}

/// The first large ones may only discover the path's MTU, in each direction.
fn fate(flow: &UdpFlow) -> [Option<String>; 2] {
    let answer = |size| if let Outcome::Answered(backend) = flow.outcome(size) { Some(backend) } else { None };
    let small = answer(SIZES[0]);
    let large = small.as_ref().and_then(|_| (0..3).find_map(|_| answer(SIZES[1])));
    [small, large]
}

fn make(lab: &Lab, change: Change, family: Family) -> Vec<Undo> {
    let (node, proto) = (&lab.n1, family.pick("ip", "ip6"));
    let ban = |hook: &str, rule: String| vec![node.firewall(&format!("filter hook {hook}"), &[&rule])];
    let (near, far, port) = (lab.a1.ip(family), lab.a2.ip(family), &lab.a1.peer_device);
    match change {
        BanBeforeNat => ban("prerouting priority raw", format!("{proto} saddr {} drop", lab.outside.ip(family))),
        BanAfterNat => ban("forward priority 0", format!("{proto} daddr {near} drop")),
        BanReplies => {
            ban("postrouting priority 0", format!("{proto} daddr {} udp sport 1-65535 drop", lab.client.ip(family)))
        }
        Blackhole => vec![node.temporarily(&format!("ip route add blackhole {far}"), &format!("ip route del {far}"))],
        WrongNeighbour => {
            let device = if lab.wiring.network == Network::Routed { port } else { "cni0" };
            let entry = format!("{near} dev {device}");
            let wrong = format!("ip neigh replace {entry} lladdr 02:00:00:00:99:99");
            vec![node.temporarily(&wrong, &format!("ip neigh del {entry} || true"))]
        }
        NarrowRoute => narrow_hop(node, &lab.a1),
        NarrowDevice => {
            let set = |mtu: &str| format!("ip link set {port} mtu {mtu}");
            let mtu = node.try_run(&format!("ip -j link show {port}")).json()[0]["mtu"].to_string();
            vec![node.temporarily(&set("1290"), &set(&mtu))]
        }
        NewPod => Vec::new(),
    }
}
