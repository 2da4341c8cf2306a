//! Runs each address's election on the wire, and tells the programs which addresses to answer for.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use shunt_common::{
    Addr,
    neighbour::{Announced, BROADCAST, Mac, Message, MessageKind},
};
use tokio::sync::mpsc;

use super::{
    cluster::Cluster,
    election::{Election, Sender, Step},
    objects::{Hardware, Interface, Member},
    uplinks::{self, Uplink},
    wire::{Heard, Wire},
};
use crate::datapath::kernel::{announced, announced::Announcement, bpf::Map};

/// A new node's announcement may arrive before its Lease does.
const CONFLICT_DELAY: Duration = Duration::from_secs(2);
const MOST_WITNESSES: usize = 8;

pub struct Announcer {
    node: String,
    map: Map<Addr, Announced>,
    heard: mpsc::Sender<Heard>,
    wires: HashMap<u32, Wire>,
    /// Every address, whether or not this node is in its subnet.
    addresses: BTreeMap<IpAddr, Announcement>,
    contests: BTreeMap<IpAddr, Contest>,
    /// Each member's name, by its MACs.
    members: HashMap<Mac, String>,
    /// When another machine was last heard on each device.
    witnessed_at: HashMap<u32, Instant>,
    /// When the API server last answered.
    pub api_seen_at: Option<Instant>,
    /// Only an answer from the API server can show that this node is not cut off.
    pub needs_api_witness: bool,
}

/// This node's part in the election for one address.
struct Contest {
    uplink: Uplink,
    election: Election,
    /// Other nodes in the subnet.
    witnesses: Vec<Interface>,
    foreign_since: Option<Instant>,
}

impl Contest {
    fn entry(&self) -> Announced {
        Announced { ifindex: self.uplink.ifindex, mac: self.uplink.interface.mac.into(), _pad: 0 }
    }

    fn message(&self, kind: MessageKind, subject: IpAddr, to: Mac) -> Message {
        let Interface { address, mac } = self.uplink.interface;
        Message { subject: subject.into(), asker: address.addr().into(), from: mac.into(), to, kind }
    }
}

impl Announcer {
    pub fn new(node: String, map: Map<Addr, Announced>, heard: mpsc::Sender<Heard>) -> Self {
        let (wires, addresses, contests, members, witnessed_at) = Default::default();
        Self {
            node,
            map,
            heard,
            wires,
            addresses,
            contests,
            members,
            witnessed_at,
            api_seen_at: None,
            needs_api_witness: false,
        }
    }

    /// Follows a change of the cluster or of the node's devices.
    pub fn update(&mut self, cluster: &Cluster, uplinks: &[Uplink]) -> Result<()> {
        let (now, mut old_contests) = (Instant::now(), std::mem::take(&mut self.contests));
        let interfaces =
            cluster.members.iter().flat_map(|member| member.interfaces.iter().map(move |one| (one, member)));
        self.members = interfaces.map(|(one, member)| (one.mac.into(), member.node.clone())).collect();
        self.addresses.clear();
        for (ip, wanted) in cluster.wanted() {
            let uplink = uplinks::find(uplinks, ip);
            let services = wanted.services.iter().map(ToString::to_string).collect();
            let (device, obstacle) = (uplink.map(|uplink| uplink.name.clone()), wanted.obstacle);
            self.addresses
                .insert(ip, Announcement { address: ip, services, node: None, device, conflict: None, obstacle });
            let Some(uplink) = uplink else { continue };
            let mut contest = match old_contests.remove(&ip).filter(|contest| contest.uplink == *uplink) {
                Some(contest) => contest,
                None => self.new_contest(ip, uplink, now)?,
            };
            // This node's Lease may be behind its device.
            let mac_of = |member: &&Member| match member.node == self.node {
                true => Some(Mac::from(uplink.interface.mac)),
                false => member.interface_for(ip).map(|one| one.mac.into()),
            };
            contest.election.set_candidates(wanted.candidates.iter().filter_map(mac_of).collect(), now);
            let others = cluster.members.iter().filter(|member| member.node != self.node);
            contest.witnesses =
                others.filter_map(|member| member.interface_for(ip)).take(MOST_WITNESSES).copied().collect();
            self.contests.insert(ip, contest);
        }
        self.wires.retain(|ifindex, _| self.contests.values().any(|contest| contest.uplink.ifindex == *ifindex));
        for contest in self.contests.values() {
            if let Entry::Vacant(wire) = self.wires.entry(contest.uplink.ifindex) {
                wire.insert(Wire::open(contest.uplink.ifindex, &self.heard)?);
            }
        }
        self.check()
    }

    /// An address that the programs are answering for stays here.
    fn new_contest(&self, ip: IpAddr, uplink: &Uplink, now: Instant) -> Result<Contest> {
        let found = self.map.get(&ip.into())?;
        let election = Election::new(uplink.interface.mac.into(), found.is_some(), now);
        let mut contest = Contest { uplink: uplink.clone(), election, witnesses: Vec::new(), foreign_since: None };
        if found.is_some_and(|found| found != contest.entry()) {
            self.map.put(&ip.into(), &contest.entry())?;
            contest.election.announce_again(now);
        }
        Ok(contest)
    }

    /// Makes the map and the elections agree. The programs remove an address when another machine announces it.
    pub fn check(&mut self) -> Result<()> {
        let mut stale: BTreeMap<IpAddr, _> =
            self.map.entries()?.into_iter().map(|(addr, _)| (addr.into(), addr)).collect();
        for (ip, contest) in self.contests.iter_mut().filter(|(_, contest)| contest.election.is_mine) {
            contest.election.is_mine = stale.remove(ip).is_some();
        }
        for (ip, addr) in stale {
            self.map.delete(&addr)?;
            tracing::info!("no longer announcing {ip}");
        }
        announced::join_groups(&self.map)
    }

    pub fn hear(&mut self, (ifindex, message): Heard) -> Result<()> {
        let (now, ip) = (Instant::now(), IpAddr::from(message.subject));
        if self.members.get(&message.from) == Some(&self.node) {
            return Ok(());
        }
        self.witnessed_at.insert(ifindex, now);
        let Some(contest) = self.contests.get_mut(&ip) else { return Ok(()) };
        if message.kind == MessageKind::Question
            || contest.uplink.ifindex != ifindex
            || message.from == contest.entry().mac
        {
            return Ok(());
        }
        let (sender, was_mine) = (
            Sender { mac: message.from, is_member: self.members.contains_key(&message.from) },
            contest.election.is_mine,
        );
        let was_foreign = contest.election.answerer().is_some_and(|last| !last.is_member);
        contest.foreign_since =
            (!sender.is_member).then(|| contest.foreign_since.filter(|_| was_foreign).unwrap_or(now));
        contest.election.hear(sender, message.kind == MessageKind::Announcement, now);
        if was_mine && !contest.election.is_mine {
            tracing::info!("{} has taken over {ip}", Hardware::from(message.from));
            self.map.delete(&message.subject)?;
        }
        Ok(())
    }

    pub fn due_at(&self) -> Option<Instant> {
        self.contests.values().map(|contest| contest.election.due_at).min()
    }

    /// Takes every step that is due.
    pub fn step(&mut self) -> Result<()> {
        let (now, mut has_claimed, mut outcome) = (Instant::now(), false, Ok(()));
        for (&ip, contest) in self.contests.iter_mut().filter(|(_, contest)| contest.election.due_at <= now) {
            let (ifindex, is_alone) = (contest.uplink.ifindex, contest.witnesses.is_empty());
            let witnessed_at =
                self.witnessed_at.get(&ifindex).copied().max(self.api_seen_at).max(is_alone.then_some(now));
            let step = contest.election.step(now, witnessed_at);
            let Some(wire) = self.wires.get(&ifindex) else { continue };
            match step {
                Step::Ask(to) => wire.send(&contest.message(MessageKind::Question, ip, to)),
                Step::AskWithWitness { is_urgent } => {
                    wire.send(&contest.message(MessageKind::Question, ip, BROADCAST));
                    for witness in &contest.witnesses {
                        wire.send(&contest.message(MessageKind::Question, witness.address.addr(), witness.mac.into()));
                    }
                    self.needs_api_witness |= is_urgent;
                }
                Step::Claim => {
                    // A full map must not hold up the other addresses.
                    if let Err(error) = self.map.put(&ip.into(), &contest.entry()) {
                        (contest.election.is_mine, outcome) = (false, Err(error.into()));
                        continue;
                    }
                    wire.send(&contest.message(MessageKind::Announcement, ip, BROADCAST));
                    tracing::info!("announcing {ip} on {}", contest.uplink.name);
                    has_claimed = true;
                }
                Step::Announce => wire.send(&contest.message(MessageKind::Announcement, ip, BROADCAST)),
            }
        }
        if has_claimed { announced::join_groups(&self.map).and(outcome) } else { outcome }
    }

    pub fn report(&self) -> Vec<Announcement> {
        let describe = |(ip, known): (&IpAddr, &Announcement)| {
            let Some(Contest { election, foreign_since, .. }) = self.contests.get(ip) else { return known.clone() };
            let other = election.answerer().map(|other| (other.mac, self.members.get(&other.mac)));
            let is_lasting = foreign_since.is_some_and(|since| since.elapsed() >= CONFLICT_DELAY);
            Announcement {
                node: if election.is_mine { Some(&self.node) } else { other.and_then(|(_, node)| node) }.cloned(),
                conflict: other
                    .filter(|(_, node)| node.is_none() && is_lasting)
                    .map(|(mac, _)| Hardware::from(mac).to_string()),
                ..known.clone()
            }
        };
        self.addresses.iter().map(describe).collect()
    }
}
