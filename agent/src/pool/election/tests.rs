//! A few nodes on one simulated network.

use super::*;

struct Network {
    nodes: Vec<Election>,
    is_cut_off: Vec<bool>,
    now: Instant,
    claims: usize,
    questions: usize,
}

fn mac(node: usize) -> Mac {
    [node as u16 + 1; 3]
}

impl Network {
    fn new(count: usize) -> Self {
        let now = Instant::now();
        let nodes = (0..count).map(|node| Election::new(mac(node), false, now)).collect();
        let mut network = Self { nodes, is_cut_off: vec![false; count], now, claims: 0, questions: 0 };
        network.tell(0..count, &Vec::from_iter(0..count));
        network.run(5000);
        network
    }

    fn tell(&mut self, nodes: impl IntoIterator<Item = usize>, candidates: &[usize]) {
        for node in nodes {
            self.nodes[node].set_candidates(candidates.iter().copied().map(mac).collect(), self.now);
        }
    }

    fn run(&mut self, millis: u64) -> Vec<usize> {
        for _ in 0..millis / 10 {
            self.now += Duration::from_millis(10);
            for node in 0..self.nodes.len() {
                if self.nodes[node].due_at <= self.now {
                    self.step(node);
                }
            }
        }
        (0..self.nodes.len()).filter(|&node| self.nodes[node].is_mine).collect()
    }

    fn step(&mut self, node: usize) {
        let (now, sender) = (self.now, |node| Sender { mac: mac(node), is_member: true });
        let step = self.nodes[node].step(now, (!self.is_cut_off[node]).then_some(now));
        self.claims += usize::from(step == Step::Claim);
        self.questions += usize::from(matches!(step, Step::Ask(_)));
        let reached =
            (0..self.nodes.len()).filter(|&other| other != node && !self.is_cut_off[other] && !self.is_cut_off[node]);
        for other in reached.collect::<Vec<_>>() {
            match step {
                Step::Claim | Step::Announce => self.nodes[other].hear(sender(node), true, now),
                Step::Ask(to) if to != BROADCAST && to != mac(other) => {}
                _ if self.nodes[other].is_mine => self.nodes[node].hear(sender(other), false, now),
                _ => {}
            }
        }
    }
}

#[test]
fn the_first_candidate_takes_a_new_address_and_keeps_it() {
    let mut network = Network::new(5);
    network.tell(0..5, &[3, 2, 1, 0]);
    assert_eq!((network.run(60_000), network.claims), (vec![0], 1));
}

#[test]
fn an_address_leaves_dead_nodes_and_does_not_return() {
    let mut network = Network::new(8);
    network.is_cut_off[..4].fill(true);
    assert_eq!(network.run(4000), [0, 4]);
    assert_eq!(network.run(60_000), [0, 4], "a node that is cut off takes nothing");
    network.is_cut_off.fill(false);
    assert_eq!(network.run(1100).len(), 1);
    assert_eq!((network.run(60_000).len(), network.claims), (1, 2));
}

#[test]
fn an_address_moves_at_once_from_a_node_that_may_not_have_it() {
    let mut network = Network::new(3);
    network.tell(1..3, &[2]);
    assert_eq!(network.run(20), [2]);
    assert_eq!((network.run(60_000), network.claims), (vec![2], 2), "the node with the old view fought back");
}

#[test]
fn another_machines_address_is_taken_only_once_it_stops_answering() {
    let (mut now, stranger) = (Instant::now(), Sender { mac: mac(9), is_member: false });
    let mut election = Election::new(mac(0), false, now);
    election.set_candidates(vec![mac(0)], now);
    for _ in 0..20 {
        assert!(matches!(election.step(now, None), Step::Ask(_)));
        election.hear(stranger, false, now);
        now = election.due_at;
    }
    assert_eq!(election.answerer(), Some(stranger));
    assert_eq!((0..5).position(|_| election.step(now, None) == Step::Claim), Some(QUESTIONS));
    assert_eq!(election.answerer(), None);
}

#[test]
fn a_thousand_nodes_ask_about_forty_times_a_second() {
    let mut network = Network::new(1000);
    network.questions = 0;
    network.run(30_000);
    assert!((35..50).contains(&(network.questions / 30)), "{}", network.questions);
}
