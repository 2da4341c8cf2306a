//! When to probe a suspect, and what the answers mean. It makes no system call, and reads no clock.
//!
//! Each suspect has a case. One answer closes it. Otherwise the suspect gets a few more probes, and some of its
//! siblings one each, as witnesses: a firewall may stop this node's probes and let clients through, so silence counts
//! only where a probe is known to work. An ejected backend is probed until it answers, and its witnesses now and then.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use shunt_common::{
    AddrPort, Port,
    failover::{self, LEASE_SECONDS, MOST_EJECTED, Target},
    service::{MemberKey, NodeId},
};

/// Of the whole node.
pub const PROBES_PER_SECOND: u32 = 100;
/// How many of those may go at once, after a quiet time.
pub const BURST: u32 = 10;
/// Less than the second after which the kernel would repeat the SYN.
const LONGEST_WAIT: Duration = Duration::from_millis(950);
/// For a trial's later probes. They make up for lost packets, and the first gives a slow backend its time.
const SHORTEST_WAIT: Duration = Duration::from_millis(400);
/// Between one suspect's probes, at the least.
pub const SPACING: Duration = Duration::from_millis(200);
const MISSES_TO_EJECT: usize = 4;
/// Before a new trial, after an answer; and after a trial that has proved nothing.
const RESTS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// Between the probes of an ejected backend: at first, and in the end.
const RECHECKS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
const LASTING: Duration = Duration::from_secs(5);
const LEASE: Duration = Duration::from_secs(LEASE_SECONDS as u64);
/// An ejection's witnesses are asked again this often, and must answer within a lease.
const REVIEW: Duration = Duration::from_secs(60);
/// How long an answer shows that probes to that backend work.
const PRECEDENT: Duration = Duration::from_secs(600);
/// Between the first probes of a dead address's neighbours, so that one that answers spares the rest.
const NEIGHBOUR_SPACING: Duration = Duration::from_millis(20);
/// How long a backend that has left its Service stays a suspect.
pub const DROPPED_FOR: Duration = Duration::from_secs(600);
const MOST_PRECEDENTS: usize = 1 << 14;
/// Nothing listens at the discard port, so a live address refuses it even if its server is too busy to answer.
const CLOSED_PORT: Port = Port::new(9);

/// What the Service maps say of a suspect.
#[derive(Clone, Debug, Default)]
pub struct Circumstances {
    /// All that an ejection would concern.
    pub members: Vec<MemberKey>,
    /// Some of them get new flows.
    pub is_in_use: bool,
    /// The ports of the members whose siblings are the witnesses.
    pub ports: Vec<Port>,
    pub witnesses: Vec<Witness>,
    pub node: NodeId,
    /// A backend at each other address of that node.
    pub neighbours: Vec<AddrPort>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Witness {
    pub address: AddrPort,
    /// A probe meets at least the firewalls that the suspect's does. NetworkPolicy lets a node reach its own pods.
    pub is_as_far: bool,
}

/// How long ago clients last had an answer from any of some members.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub since_answer: Duration,
    /// To a connection that came from this node's address, as a probe does.
    pub since_reach: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub to: AddrPort,
    pub sent_at: Instant,
    pub deadline: Instant,
    case: Target,
    witness: Option<Witness>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeResult {
    Accepted,
    Refused,
    Silence,
    /// The probe could not be sent.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Judgement {
    /// When the last probe that failed was sent.
    pub confirmed_at: Instant,
    pub is_lasting: bool,
    pub port: Port,
}

#[derive(Debug)]
enum Stage {
    Trial { missed: usize, was_refused: bool, neighbour_on: Option<NodeId> },
    Ejected { verdict: Judgement, proved_at: Instant },
    Resting { is_suspected: bool },
}

#[derive(Debug)]
struct Case {
    stage: Stage,
    /// The port at which it was suspected.
    port: Port,
    /// Of the next probe, or of the rest's end.
    due: Instant,
    /// When the trial's first probe was sent, and the latest.
    began: Instant,
    last_sent_at: Instant,
    sent: usize,
    facts: Option<Circumstances>,
    learnt_at: Instant,
    unasked: Vec<Witness>,
    /// When the first of the present witnesses answered: any, and one that is as far away.
    witnessed_at: [Option<Instant>; 2],
    /// The ports that have left their Services with no warning, and when.
    dropped: BTreeMap<Port, Instant>,
}

pub struct Trials {
    cases: BTreeMap<Target, Case>,
    precedents: HashMap<AddrPort, Instant>,
    /// The probes so far have used the node's budget up to this time.
    spent_until: Instant,
}

fn is_whole(target: &Target) -> bool {
    target.port == Port(0)
}

impl Case {
    fn new(port: Port, due: Instant, neighbour_on: Option<NodeId>) -> Self {
        let stage = Stage::Trial { missed: 0, was_refused: false, neighbour_on };
        let (sent, facts, unasked, witnessed_at, dropped) = Default::default();
        Self {
            stage,
            port,
            due,
            began: due,
            last_sent_at: due,
            sent,
            facts,
            learnt_at: due,
            unasked,
            witnessed_at,
            dropped,
        }
    }

    fn ports(&self) -> &[Port] {
        self.facts.as_ref().map_or(&[], |facts| &facts.ports)
    }

    fn probes_in_trial(&self) -> usize {
        MISSES_TO_EJECT.max(2 + self.ports().len())
    }

    /// Trials that are under way go first, so that a flood of suspicions cannot hold them up.
    fn turn(&self) -> Option<(u8, Instant)> {
        match self.stage {
            _ if !self.unasked.is_empty() => Some((0, self.learnt_at)),
            Stage::Trial { .. } if self.sent == 0 => Some((1, self.due)),
            Stage::Trial { .. } if self.facts.is_some() && self.sent < self.probes_in_trial() => Some((0, self.due)),
            Stage::Ejected { .. } => Some((1, self.due)),
            _ => None,
        }
    }

    fn lacks_facts(&self, now: Instant) -> bool {
        match self.stage {
            Stage::Trial { missed, .. } => self.facts.is_none() && self.sent > 0 && (missed > 0 || now >= self.due),
            Stage::Ejected { .. } => now >= self.learnt_at + REVIEW,
            Stage::Resting { .. } => false,
        }
    }

    fn send(&mut self, case: Target, now: Instant) -> Probe {
        if let Some(witness) = self.unasked.pop() {
            return Probe {
                to: witness.address,
                sent_at: now,
                deadline: now + LONGEST_WAIT,
                case,
                witness: Some(witness),
            };
        }
        let port = match self.sent {
            1 if is_whole(&case) => CLOSED_PORT,
            nth => nth.checked_rem(self.ports().len()).map_or(self.port, |at| self.ports()[at]),
        };
        self.began = if self.sent == 0 { now } else { self.began };
        let recheck = ((now - self.began) / 8).clamp(RECHECKS[0], RECHECKS[1]);
        let deadline;
        (self.due, deadline) = match self.stage {
            Stage::Ejected { .. } => (now + recheck, now + LONGEST_WAIT),
            _ => (now + SPACING, (self.began + LONGEST_WAIT).max(now + SHORTEST_WAIT)),
        };
        (self.sent, self.last_sent_at) = (self.sent + 1, now);
        Probe { to: AddrPort::new(case.addr, port), sent_at: now, deadline, case, witness: None }
    }

    /// A dropped backend gets no traffic that could suspect it again, so it is tried until it answers a probe.
    fn rest(&mut self, until: Instant) {
        let dropped = std::mem::take(&mut self.dropped);
        let stage = Stage::Resting { is_suspected: !dropped.is_empty() };
        *self = Self { stage, dropped, ..Self::new(self.port, until, None) };
    }
}

impl Trials {
    pub fn new(now: Instant) -> Self {
        Self { cases: BTreeMap::new(), precedents: HashMap::new(), spent_until: now }
    }

    pub fn is_idle(&self) -> bool {
        self.cases.is_empty()
    }

    /// `port` is the one to probe first.
    pub fn suspect(&mut self, target: Target, port: Port, now: Instant) {
        if !self.is_ejected(&failover::whole(target.addr))
            && let Some(Case { stage: Stage::Resting { is_suspected }, .. }) =
                self.open(target, Case::new(port, now, None))
        {
            *is_suspected = true;
        }
    }

    /// A backend has left its Service with no warning. If it is dead, its connections should be reset.
    pub fn suspect_dropped(&mut self, backend: AddrPort, now: Instant) {
        let target = failover::whole(backend.addr);
        self.suspect(target, backend.port, now);
        self.cases.get_mut(&target).map(|case| case.dropped.insert(backend.port, now));
    }

    fn open(&mut self, target: Target, new: Case) -> Option<&mut Case> {
        let has_room = self.cases.len() < MOST_EJECTED as usize || self.cases.contains_key(&target);
        has_room.then(|| self.cases.entry(target).or_insert(new))
    }

    /// Kubernetes has found it ready again.
    pub fn pardon(&mut self, backend: AddrPort) {
        self.cases.remove(&backend);
        self.cases.remove(&failover::whole(backend.addr));
    }

    /// Closes the cases that concern no other member, since a new pod may get the address.
    pub fn forget(&mut self, member: &MemberKey) {
        for target in [member.address, failover::whole(member.address.addr)] {
            if let Some(Case { facts: Some(facts), dropped, .. }) = self.cases.get_mut(&target) {
                facts.members.retain(|other| other != member);
                if facts.members.is_empty() && dropped.is_empty() {
                    self.cases.remove(&target);
                }
            }
        }
    }

    /// Ends the rests and the ejections whose time is up.
    pub fn expire(&mut self, now: Instant) {
        self.cases.retain(|_, case| match case.stage {
            Stage::Resting { is_suspected } if now >= case.due => {
                case.stage = Case::new(case.port, now, None).stage;
                is_suspected
            }
            Stage::Ejected { verdict, .. } => now < verdict.confirmed_at + LEASE,
            _ => true,
        });
    }

    /// The suspects to [`Self::learn`] about.
    pub fn lacking_facts(&self, now: Instant) -> Vec<Target> {
        self.cases.iter().filter(|(_, case)| case.lacks_facts(now)).map(|(target, _)| *target).collect()
    }

    pub fn learn(&mut self, target: Target, facts: Circumstances, now: Instant) {
        let Some(case) = self.cases.get_mut(&target) else { return };
        // With no member left, its Services are gone too.
        case.dropped.retain(|_, at| now < *at + DROPPED_FOR && !facts.members.is_empty());
        if facts.witnesses.is_empty() || !facts.is_in_use && case.dropped.is_empty() {
            return case.rest(now + RESTS[1]);
        }
        case.witnessed_at = [None; 2];
        (case.unasked, case.facts, case.learnt_at) = (facts.witnesses.clone(), Some(facts), now);
        if !is_whole(&target) && matches!(case.stage, Stage::Trial { was_refused: false, .. }) {
            self.suspect(failover::whole(target.addr), target.port, now);
        }
    }

    pub fn next_probe(&mut self, now: Instant) -> Option<Probe> {
        let cost = Duration::from_secs(1) / PROBES_PER_SECOND;
        if self.spent_until >= now + cost * BURST {
            return None;
        }
        let due = self.cases.iter_mut().filter(|(_, case)| case.turn().is_some_and(|(_, due)| due <= now));
        let (target, case) = due.min_by_key(|(_, case)| case.turn())?;
        self.spent_until = self.spent_until.max(now) + cost;
        Some(case.send(*target, now))
    }

    pub fn hear(
        &mut self,
        probe: &Probe,
        answer: ProbeResult,
        now: Instant,
        traffic: impl FnOnce(&[MemberKey]) -> Traffic,
    ) {
        let is_alive = answer == ProbeResult::Accepted || answer == ProbeResult::Refused && is_whole(&probe.case);
        if matches!(answer, ProbeResult::Accepted | ProbeResult::Refused) {
            self.note_precedent(probe.to, answer, now);
        }
        let Some(case) = self.cases.get_mut(&probe.case) else { return };
        match (probe.witness, &case.stage) {
            (_, Stage::Resting { .. }) => {}
            (Some(witness), _) if is_alive => {
                case.witnessed_at[..=witness.is_as_far.into()]
                    .iter_mut()
                    .for_each(|first| _ = first.get_or_insert(now));
            }
            (Some(_), _) => {}
            (None, &Stage::Trial { neighbour_on: Some(node), .. }) if is_alive => {
                self.cases.retain(
                    |_, case| !matches!(case.stage, Stage::Trial { neighbour_on, .. } if neighbour_on == Some(node)),
                );
            }
            (None, _) if is_alive || answer == ProbeResult::Unknown => {
                case.dropped.clear();
                case.rest(now + RESTS[0]);
            }
            (None, _) if case.sent > 0 && probe.sent_at >= case.began => self.count_miss(probe, answer, now, traffic),
            (None, _) => {}
        }
    }

    /// A refusal may be a firewall's, so it shows only that probes get as far as an address.
    fn note_precedent(&mut self, backend: AddrPort, answer: ProbeResult, now: Instant) {
        if self.precedents.len() >= MOST_PRECEDENTS {
            self.precedents.clear();
        }
        self.precedents.insert(failover::whole(backend.addr), now);
        self.precedents.extend((answer == ProbeResult::Accepted).then_some((backend, now)));
    }

    fn count_miss(
        &mut self,
        probe: &Probe,
        answer: ProbeResult,
        now: Instant,
        traffic: impl FnOnce(&[MemberKey]) -> Traffic,
    ) {
        let Some(case) = self.cases.get_mut(&probe.case) else { return };
        let (needed, mut failed_at) = (case.probes_in_trial(), probe.sent_at);
        if let Stage::Trial { missed, was_refused, .. } = &mut case.stage {
            *missed += 1;
            *was_refused |= answer == ProbeResult::Refused;
            if *missed < needed {
                return;
            }
            // They may have failed in any order.
            failed_at = case.last_sent_at;
        }
        let traffic = traffic(case.facts.as_ref().map_or(&[], |facts| &facts.members));
        if traffic.since_answer <= now - case.began {
            return case.rest(now + RESTS[0]);
        }
        let has_worked =
            traffic.since_reach < PRECEDENT || self.precedents.get(&probe.case).is_some_and(|&at| now - at < PRECEDENT);
        // A witness that answered only later may have shared the suspect's outage.
        let proof = case.witnessed_at[usize::from(!has_worked)].filter(|&at| at <= failed_at);
        let proved_at = match case.stage {
            Stage::Ejected { proved_at, .. } => proof.max(Some(proved_at)),
            _ => proof,
        };
        let Some(proved_at) = proved_at.filter(|&at| now < at + REVIEW + LEASE) else {
            return case.rest(now + RESTS[1]);
        };
        let is_lasting = failed_at >= case.began + LASTING;
        let verdict = Judgement { confirmed_at: failed_at, is_lasting, port: case.port };
        let was = std::mem::replace(&mut case.stage, Stage::Ejected { verdict, proved_at });
        if let Stage::Trial { neighbour_on, .. } = was
            && is_whole(&probe.case)
        {
            self.spread(probe.case, neighbour_on.is_none(), now);
        }
    }

    /// A dead address needs no cases for its ports. Its node may be dead too, with every backend that it has.
    fn spread(&mut self, dead: Target, suspects_node: bool, now: Instant) {
        self.cases.retain(|target, case| {
            target.addr != dead.addr || is_whole(target) || matches!(case.stage, Stage::Ejected { .. })
        });
        let Some(facts) = self.cases.get_mut(&dead).and_then(|case| case.facts.as_mut()) else { return };
        let (node, neighbours) = (facts.node, std::mem::take(&mut facts.neighbours));
        for (nth, neighbour) in (0..).zip(neighbours).filter(|_| suspects_node) {
            let case = Case::new(neighbour.port, now + NEIGHBOUR_SPACING * nth, Some(node));
            self.open(failover::whole(neighbour.addr), case);
        }
    }

    fn is_ejected(&self, target: &Target) -> bool {
        self.cases.get(target).is_some_and(|case| matches!(case.stage, Stage::Ejected { .. }))
    }

    pub fn is_on_trial(&self, target: &Target) -> bool {
        self.cases.get(target).is_some_and(|case| matches!(case.stage, Stage::Trial { .. }))
    }

    pub fn ejected(&self) -> impl Iterator<Item = Ejected<'_>> {
        self.cases.iter().filter_map(|(&target, case)| match (&case.stage, &case.facts) {
            (&Stage::Ejected { verdict, .. }, Some(facts)) => {
                Some(Ejected { target, verdict, members: &facts.members, dropped: &case.dropped })
            }
            _ => None,
        })
    }
}

pub struct Ejected<'a> {
    pub target: Target,
    pub verdict: Judgement,
    pub members: &'a [MemberKey],
    pub dropped: &'a BTreeMap<Port, Instant>,
}
