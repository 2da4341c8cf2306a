//! The rules of both halves, in a simulated cluster. Each backend is the only one on its address.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use shunt_common::{
    Addr, AddrPort, Port,
    failover::{self, Conviction, Rank, Tie},
    service::MemberKey,
    wire::Proto,
};

use super::trials::*;

const TICK: Duration = Duration::from_millis(20);
const PORT: Port = Port::new(8080);
/// The node whose rules these are.
const HERE: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Healthy,
    /// Nothing listens.
    Refusing,
    /// Its port drops SYNs, and its address is alive.
    Overloaded,
    Dead,
}

#[derive(Clone, Copy, Debug)]
struct Pod {
    service: u64,
    node: u64,
    state: State,
}

struct Cluster {
    pods: Vec<Pod>,
    /// What a NetworkPolicy does to other nodes' probes, by Service.
    policies: HashMap<u64, ProbeResult>,
    trials: Trials,
    now: Instant,
    pending: Vec<(Probe, ProbeResult)>,
    sent: Vec<Probe>,
    /// Clients get answers from these, whatever probes find.
    answering: BTreeSet<usize>,
}

fn member(nth: usize, pod: &Pod) -> MemberKey {
    MemberKey { id: pod.service, address: address(nth) }
}

fn address(nth: usize) -> AddrPort {
    AddrPort::new(Addr::v4(nth as u32), PORT)
}

fn healthy(service: u64, node: u64) -> Pod {
    Pod { service, node, state: State::Healthy }
}

fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

impl Cluster {
    fn new(pods: Vec<Pod>) -> Self {
        let (now, (policies, pending, sent, answering)) = (Instant::now(), Default::default());
        Self { pods, policies, trials: Trials::new(now), now, pending, sent, answering }
    }

    /// One Service, with a backend on each of these nodes.
    fn of(nodes: &[u64]) -> Self {
        Self::new(nodes.iter().map(|&node| healthy(1, node)).collect())
    }

    fn suspect(&mut self, nth: usize) {
        self.trials.suspect(address(nth), PORT, self.now);
    }

    fn answer(&self, to: AddrPort) -> ProbeResult {
        let pod = self.pods[to.addr.last_word() as usize];
        match (pod.state, self.policies.get(&pod.service).filter(|_| pod.node != HERE)) {
            (State::Dead, _) => ProbeResult::Silence,
            (_, Some(&answer)) => answer,
            _ if to.port != PORT => ProbeResult::Refused,
            (State::Healthy, _) => ProbeResult::Accepted,
            (State::Refusing, _) => ProbeResult::Refused,
            (State::Overloaded, _) => ProbeResult::Silence,
        }
    }

    fn facts(&self, nth: usize) -> Circumstances {
        let (pod, others) = (self.pods[nth], self.pods.iter().enumerate().filter(|(other, _)| *other != nth));
        let siblings = others.clone().filter(|(_, other)| other.service == pod.service);
        let witness = |(at, other): (usize, &Pod)| Witness {
            address: address(at),
            is_as_far: pod.node == HERE || other.node != HERE,
        };
        Circumstances {
            members: vec![member(nth, &pod)],
            is_in_use: true,
            ports: vec![PORT],
            witnesses: siblings.take(3).map(witness).collect(),
            node: pod.node,
            neighbours: others.filter(|(_, other)| other.node == pod.node).map(|(at, _)| address(at)).collect(),
        }
    }

    fn run(&mut self, time: Duration) {
        for _ in 0..time.div_duration_f64(TICK).round() as u32 {
            self.now += TICK;
            let now = self.now;
            let is_over =
                |(probe, answer): &mut (Probe, ProbeResult)| *answer != ProbeResult::Silence || now >= probe.deadline;
            for (probe, answer) in Vec::from_iter(self.pending.extract_if(.., is_over)) {
                let is_answering = self.answering.contains(&(probe.to.addr.last_word() as usize));
                let since_answer = if is_answering { Duration::ZERO } else { Duration::MAX };
                self.trials.hear(&probe, answer, now, |_| Traffic { since_answer, since_reach: Duration::MAX });
            }
            self.trials.expire(now);
            for target in self.trials.lacking_facts(now) {
                self.trials.learn(target, self.facts(target.addr.last_word() as usize), now);
            }
            while let Some(probe) = self.trials.next_probe(now) {
                self.pending.push((probe, self.answer(probe.to)));
                self.sent.push(probe);
            }
        }
    }

    fn conviction(&self, nth: usize, proto: Proto) -> Conviction {
        failover::conviction(&address(nth), proto, |target| {
            let verdict = self.trials.ejected().find(|one| one.target == *target).map(|one| one.verdict);
            verdict
                .map_or(Conviction::None, |one| if one.is_lasting { Conviction::Lasting } else { Conviction::Recent })
        })
    }

    fn ejected(&self, proto: Proto) -> Vec<usize> {
        (0..self.pods.len()).filter(|&nth| self.conviction(nth, proto) != Conviction::None).collect()
    }

    /// Breaks a backend, has a client notice, and waits.
    fn fail(&mut self, nth: usize, state: State, wait: f64) {
        self.pods[nth].state = state;
        self.suspect(nth);
        self.run(seconds(wait));
    }
}

const NONE: [usize; 0] = [];

#[test]
fn a_suspect_that_answers_costs_one_probe() {
    let mut cluster = Cluster::of(&[1, 2, 3]);
    cluster.run(seconds(5.0));
    assert!(cluster.sent.is_empty());
    cluster.fail(1, State::Healthy, 60.0);
    assert_eq!((cluster.sent.len(), cluster.trials.is_idle()), (1, true));
}

#[test]
fn a_broken_port_is_ejected_for_tcp_and_a_dead_address_for_all() {
    for (state, wait, for_udp) in [(State::Refusing, 0.8, 0), (State::Overloaded, 1.1, 0), (State::Dead, 1.4, 1)] {
        let mut cluster = Cluster::of(&[1, 2, 3]);
        cluster.fail(1, state, wait);
        assert_eq!((cluster.ejected(Proto::TCP), cluster.ejected(Proto::UDP).len()), (vec![1], for_udp), "{state:?}");
        cluster.run(seconds(600.0));
        assert_eq!(cluster.ejected(Proto::TCP), [1], "{state:?}");
        cluster.pods[1].state = State::Healthy;
        cluster.run(seconds(7.0));
        assert!(cluster.trials.is_idle(), "{state:?}");
    }
}

#[test]
fn a_session_leaves_only_a_backend_that_has_been_dead_for_seconds() {
    let mut cluster = Cluster::of(&[1, 2, 3]);
    let ranks = |cluster: &Cluster| {
        [Tie::None, Tie::Session].map(|tie| failover::rank(tie, cluster.conviction(1, Proto::TCP), || false))
    };
    cluster.fail(1, State::Dead, 5.0);
    assert_eq!(ranks(&cluster), [Rank::Ejected, Rank::Fit]);
    cluster.run(seconds(2.5));
    assert_eq!(ranks(&cluster), [Rank::Ejected; 2]);
}

#[test]
fn any_number_may_go_while_one_works() {
    let mut cluster = Cluster::of(&[2, 3, 4, 5]);
    (0..3).for_each(|nth| cluster.fail(nth, State::Refusing, 0.0));
    cluster.run(seconds(1.0));
    assert_eq!(cluster.ejected(Proto::TCP), [0, 1, 2]);
    cluster.fail(3, State::Refusing, 80.0);
    assert_eq!((cluster.ejected(Proto::TCP), cluster.trials.is_idle()), (vec![], true));
}

#[test]
fn a_local_witness_is_enough_only_for_a_backend_that_has_answered_before() {
    let mut cluster = Cluster::of(&[1, 2]);
    cluster.fail(1, State::Dead, 10.0);
    assert_eq!(cluster.ejected(Proto::TCP), NONE);
    cluster.fail(1, State::Healthy, 10.0);
    cluster.fail(1, State::Dead, 2.0);
    assert_eq!(cluster.ejected(Proto::TCP), [1]);
}

#[test]
fn a_backend_that_answers_clients_is_not_ejected() {
    let mut cluster = Cluster::of(&[1, 2, 3]);
    cluster.answering.insert(1);
    cluster.fail(1, State::Dead, 3.0);
    assert_eq!(cluster.ejected(Proto::TCP), NONE);
}

#[test]
fn one_failure_teaches_a_dead_node_and_a_dead_pod_troubles_few_neighbours() {
    let pods = || (0..60).map(|nth| healthy(nth / 3, 1 + nth % 3));
    let on_node_3 = |pod: Pod| if pod.node == 3 { Pod { state: State::Dead, ..pod } } else { pod };
    let mut cluster = Cluster::new(pods().map(on_node_3).collect());
    cluster.fail(2, State::Dead, 5.0);
    assert_eq!(cluster.ejected(Proto::UDP), Vec::from_iter((2..60).step_by(3)));

    let mut cluster = Cluster::new(pods().collect());
    cluster.fail(2, State::Dead, 5.0);
    let bystanders = cluster.sent.iter().filter(|probe| probe.to.addr.last_word() > 2).count();
    assert_eq!((cluster.ejected(Proto::UDP), bystanders), (vec![2], 1));
}

#[test]
fn only_a_dead_address_has_dropped_ports_to_reset() {
    for (state, expected) in [(State::Dead, 1), (State::Overloaded, 0), (State::Refusing, 0), (State::Healthy, 0)] {
        let mut cluster = Cluster::of(&[1, 2, 3]);
        cluster.pods[1].state = state;
        cluster.trials.suspect_dropped(address(1), cluster.now);
        cluster.run(seconds(2.0));
        assert_eq!(cluster.trials.ejected().flat_map(|one| one.dropped).count(), expected, "{state:?}");
    }
}

fn pod() -> impl Strategy<Value = Pod> {
    use State::*;
    let state = prop_oneof![6 => Just(Healthy), 1 => Just(Refusing), 1 => Just(Overloaded), 1 => Just(Dead)];
    (0..4_u64, 1..5_u64, state).prop_map(|(service, node, state)| Pod { service, node, state })
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// The others fail at any backend at any time, healthy or not, as a policy or a short TTL can make them.
    #[test]
    fn no_set_of_clients_changes_what_another_gets_from_healthy_backends(
        pods in vec(pod(), 1..24),
        policies in vec((0..4_u64, prop_oneof![Just(ProbeResult::Silence), Just(ProbeResult::Refused)]), 0..3),
        failures in vec(vec((1..6_u32, any::<prop::sample::Index>(), any::<bool>()), 0..12), 20..60),
    ) {
        const VICTIM: u32 = 0;
        let (mut cluster, mut avoided) = (Cluster::new(pods.clone()), BTreeSet::new());
        cluster.policies.extend(policies);
        for failures in failures {
            for (client, at, is_udp) in failures {
                let nth = at.index(pods.len());
                avoided.insert(failover::avoidance_key(client, &member(nth, &pods[nth])));
                let target = if is_udp { failover::whole(address(nth).addr) } else { address(nth) };
                cluster.trials.suspect(target, PORT, cluster.now);
            }
            cluster.run(seconds(0.2));
            for (nth, pod) in pods.iter().enumerate().filter(|(_, pod)| pod.state == State::Healthy) {
                let is_avoided = || avoided.contains(&failover::avoidance_key(VICTIM, &member(nth, pod)));
                for tie in [Tie::None, Tie::Hash, Tie::Session] {
                    prop_assert_eq!(failover::rank(tie, cluster.conviction(nth, Proto::TCP), is_avoided), Rank::Fit);
                }
            }
        }
    }
}

#[test]
fn no_flood_of_suspicions_passes_the_budget_or_holds_up_a_trial() {
    let mut cluster = Cluster::new((0..600).map(|nth| healthy(nth / 3, 2 + nth)).collect());
    cluster.pods[0].state = State::Refusing;
    for _ in 0..50 {
        (0..600).for_each(|nth| cluster.suspect(nth));
        cluster.run(seconds(0.2));
    }
    assert_eq!(cluster.ejected(Proto::TCP), [0]);
    assert!((900..=10 * PROBES_PER_SECOND + BURST).contains(&(cluster.sent.len() as u32)), "{}", cluster.sent.len());
    let to_suspect: Vec<_> = cluster.sent.iter().filter(|probe| probe.to == address(0)).collect();
    assert!(to_suspect.windows(2).all(|pair| pair[1].sent_at - pair[0].sent_at >= SPACING));
}

#[test]
fn a_dropped_backend_waits_for_a_witness() {
    let mut cluster = Cluster::new(vec![Pod { state: State::Dead, ..healthy(1, 2) }]);
    cluster.trials.suspect_dropped(address(0), cluster.now);
    cluster.run(seconds(60.0));
    cluster.pods.push(healthy(1, 3));
    cluster.run(seconds(8.0));
    assert_eq!(cluster.trials.ejected().flat_map(|one| one.dropped).count(), 1);
    cluster.pods.pop();
    cluster.run(DROPPED_FOR);
    assert!(cluster.trials.is_idle());
}

#[test]
fn a_dropped_backend_is_forgotten_with_its_service() {
    let mut cluster = Cluster::new(vec![Pod { state: State::Dead, ..healthy(1, 2) }]);
    cluster.trials.suspect_dropped(address(0), cluster.now);
    cluster.run(TICK);
    cluster.trials.learn(failover::whole(address(0).addr), Circumstances::default(), cluster.now);
    cluster.run(seconds(6.0));
    assert_eq!((cluster.sent.len(), cluster.trials.is_idle()), (1, true));
}

#[test]
fn a_dropped_backend_that_answered_a_client_a_moment_ago_is_tried_again() {
    let mut cluster = Cluster::of(&[1, 2, 3]);
    cluster.pods[1].state = State::Dead;
    cluster.answering.insert(1);
    cluster.trials.suspect_dropped(address(1), cluster.now);
    cluster.run(seconds(1.5));
    cluster.answering.clear();
    cluster.run(seconds(2.5));
    assert_eq!(cluster.trials.ejected().flat_map(|one| one.dropped).count(), 1);
}
