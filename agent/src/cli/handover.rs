//! The first half of `shunt drain`: waits until kube-proxy can take the node's new connections.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use shunt_common::{
    node::control,
    time::{Ticks, seconds},
};

use super::console::say;
use crate::{
    datapath::Maps,
    kube_proxy,
    kube_proxy::{Answer, BIND_TIME, connections, ports, rules},
    node::links::has_ipvs_device,
    text::some_of,
};

const POLL: Duration = Duration::from_millis(250);
/// A look at the open sockets visits every pod, and the wait for them may be long.
const SOCKETS_POLL: Duration = Duration::from_secs(2);
/// Longer than from one such look to the next.
const HANDOVER_LEASE: Ticks = seconds(30);
/// How long shunt keeps kube-proxy's ports closed at a time, which is called an offer. Load balancers' health checks
/// fail until kube-proxy opens them.
const OFFER: Duration = Duration::from_secs(10);
const BETWEEN_OFFERS: Duration = Duration::from_secs(20);
/// The limits without `--timeout`: for kube-proxy to show itself, and for its first sync.
const START_LIMIT: Duration = Duration::from_secs(30);
const SYNC_LIMIT: Duration = Duration::from_secs(300);

pub struct Handover<'a> {
    maps: &'a Maps,
    health: SocketAddr,
    metrics: SocketAddr,
    /// When the latest offer of the ports began.
    offered: Option<Instant>,
    is_offering: bool,
    /// Since when kube-proxy has answered on its health port alone.
    without_metrics_since: Instant,
}

/// Why kube-proxy cannot take over yet.
#[derive(PartialEq)]
enum Obstacle {
    Absent,
    Unhealthy,
    Unsynced,
    /// It may be about to open its metrics port.
    NoMetricsYet,
    NoRules,
    UnreadableRules(String),
    /// These clients have connections that IPVS could break.
    OpenSockets(BTreeSet<IpAddr>),
    UnreadableSockets(String),
}

impl Obstacle {
    /// How long it is waited out without `--timeout`.
    fn limit(&self) -> Duration {
        match self {
            Self::Absent => START_LIMIT,
            Self::OpenSockets(_) => Duration::MAX,
            _ => SYNC_LIMIT,
        }
    }

    fn remedy(&self) -> &'static str {
        match self {
            Self::OpenSockets(_) | Self::UnreadableSockets(_) => {
                "--force drains anyway, and an old connection then hangs if a new one gets its port and backend"
            }
            _ => {
                "Start kube-proxy or read its log, then try again; --force drains anyway, and new connections then \
                 fail until kube-proxy is ready"
            }
        }
    }
}

impl<'a> Handover<'a> {
    pub fn new(maps: &'a Maps, health: SocketAddr, metrics: SocketAddr) -> Self {
        Self { maps, health, metrics, offered: None, is_offering: false, without_metrics_since: Instant::now() }
    }

    /// Whether shunt had kube-proxy's ports, and has them closed at this moment.
    pub fn is_offering(&self) -> bool {
        self.is_offering
    }

    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<()> {
        let (began, mut last_said) = (Instant::now(), None);
        loop {
            let (health, metrics) = (kube_proxy::health(self.health), kube_proxy::metrics(self.metrics));
            let Some(obstacle) = self.obstacle(health, metrics) else { return Ok(()) };
            self.offer_ports(health, metrics)?;

            // However short the timeout is, a ready kube-proxy gets the time that it needs to open its ports.
            let is_settling = self.is_offering || obstacle == Obstacle::NoMetricsYet;
            let limit = timeout.unwrap_or(obstacle.limit());
            let reason = self.describe(&obstacle);
            if began.elapsed() >= if is_settling { limit.max(OFFER) } else { limit } {
                ports::withdraw(self.maps)?;
                bail!(
                    "refusing to drain after {} s, because {reason}. shunt still serves this node. {}",
                    began.elapsed().as_secs(),
                    obstacle.remedy()
                );
            }
            let is_slow = !is_settling && matches!(obstacle, Obstacle::OpenSockets(_));
            if !is_settling && last_said.as_ref() != Some(&obstacle) {
                say(&format!("Waiting, because {reason}."));
                last_said = Some(obstacle);
            }
            thread::sleep(if is_slow { SOCKETS_POLL } else { POLL });
        }
    }

    fn obstacle(&mut self, health: Answer, metrics: Answer) -> Option<Obstacle> {
        if metrics != Answer::Nobody || !health.is_kube_proxy() {
            self.without_metrics_since = Instant::now();
        }
        match (health, metrics) {
            (Answer::Nobody | Answer::Shunt, _) => return Some(Obstacle::Absent),
            (_, Answer::Unhealthy) => return Some(Obstacle::Unsynced),
            (Answer::Unhealthy, _) => return Some(Obstacle::Unhealthy),
            (_, Answer::Healthy) => {}
            _ if self.without_metrics_since.elapsed() < BIND_TIME => return Some(Obstacle::NoMetricsYet),
            _ => {}
        }
        match rules::read() {
            Err(error) => return Some(Obstacle::UnreadableRules(format!("{error:#}"))),
            Ok(places) if places.is_empty() => return Some(Obstacle::NoRules),
            Ok(_) => {}
        }
        match self.clients_at_risk() {
            Err(error) => return Some(Obstacle::UnreadableSockets(format!("{error:#}"))),
            Ok(clients) if !clients.is_empty() => return Some(Obstacle::OpenSockets(BTreeSet::from_iter(clients))),
            Ok(_) => {}
        }
        if metrics == Answer::Nobody {
            say(&format!(
                "Warning: kube-proxy has no metrics at {} (see --kube-proxy-metrics-address), so its rules on this \
                 node are the only sign that it has synced.",
                self.metrics
            ));
        }
        None
    }

    /// Those with connections that IPVS could break. For a while, the connect hook opens no more such connections.
    fn clients_at_risk(&self) -> Result<Vec<IpAddr>> {
        if !has_ipvs_device() {
            return Ok(Vec::new());
        }
        self.maps.control.lease(control::HANDOVER_UNTIL, HANDOVER_LEASE)?;
        connections::unknown_to_ipvs(self.maps)
    }

    /// Offers the ports at the start. Later offers need kube-proxy's rules on the node, as a sign that it has started.
    fn offer_ports(&mut self, health: Answer, metrics: Answer) -> Result<()> {
        let is_due = |last: Instant| {
            last.elapsed() >= OFFER + BETWEEN_OFFERS && rules::read().is_ok_and(|places| !places.is_empty())
        };
        if [health, metrics].contains(&Answer::Shunt) && self.offered.is_none_or(is_due) {
            say("Giving up the health and metrics ports for up to 10 s, so that kube-proxy can open them and \
                 report whether it is ready.");
            (self.offered, self.is_offering) = (Some(Instant::now()), true);
        }
        if !self.is_offering {
            return Ok(());
        }
        // Until kube-proxy has synced, it is shunt that should answer on the healthCheckNodePorts.
        let is_taken = health.is_kube_proxy() && metrics.is_kube_proxy();
        self.is_offering = !is_taken && self.offered.is_some_and(|began| began.elapsed() < OFFER);
        Ok(if self.is_offering { ports::request(self.maps) } else { ports::withdraw(self.maps) }?)
    }

    fn describe(&self, obstacle: &Obstacle) -> String {
        match obstacle {
            Obstacle::Absent => format!("kube-proxy does not answer at {}", self.health),
            Obstacle::Unhealthy => format!("kube-proxy reports at {} that it is not healthy", self.health),
            Obstacle::Unsynced => "kube-proxy has not finished its first sync, or is too busy to say so".into(),
            Obstacle::NoMetricsYet => format!("kube-proxy has no metrics at {} to show its first sync", self.metrics),
            Obstacle::NoRules => "kube-proxy has no rules on this node".into(),
            Obstacle::UnreadableRules(error) => format!("kube-proxy's rules cannot be checked: {error}"),
            Obstacle::OpenSockets(clients) => format!(
                "IPVS could break the open connections of {}. Restart any client there that never ends its own",
                some_of(clients, 5)
            ),
            Obstacle::UnreadableSockets(error) => format!("IPVS could break open connections, and shunt {error}"),
        }
    }
}
