//! What each client has yet to hear.
//!
//! A client is owed names, never messages: a Service is computed only when its turn comes. So a client that stops
//! reading costs a few sets of names, none larger than the cluster, however much changes meanwhile.

use std::{
    collections::BTreeSet,
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use shunt_services::{Delta, NodeView, Service, ServiceName, SharedView};
use tokio::{sync::Notify, task::coop::consume_budget};

use super::proto::{self, Synced, watch_response::Change};

/// A message repeats the endpoints and source ranges for each port, so a few small objects could make a huge one.
const LARGEST_SERVICE: usize = 500_000;

pub struct Hub {
    view: SharedView,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    phase: Phase,
    clients: Vec<Weak<Client>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Listing,
    Complete,
    Closed,
}

struct Client {
    backlog: Mutex<Backlog>,
    news: Notify,
}

#[derive(Default)]
struct Backlog {
    /// The Services that it asked for; empty for all.
    only: BTreeSet<ServiceName>,
    /// Those that it believes to exist.
    known: BTreeSet<ServiceName>,
    /// What is being sent, with `synced` to follow.
    round: Option<Round>,
    next: Round,
    had_snapshot: bool,
}

#[derive(Default)]
struct Round {
    node: bool,
    services: BTreeSet<ServiceName>,
}

impl Hub {
    pub fn new(view: SharedView) -> Self {
        Self { view, state: Mutex::default() }
    }

    pub fn is_complete(&self) -> bool {
        lock(&self.state).phase == Phase::Complete
    }

    pub fn subscribe(self: Arc<Self>, only: BTreeSet<ServiceName>) -> Subscription {
        let backlog = Mutex::new(Backlog { only, ..Backlog::default() });
        let client = Arc::new(Client { backlog, news: Notify::new() });
        let mut state = lock(&self.state);
        state.clients.retain(|client| client.strong_count() > 0);
        state.clients.push(Arc::downgrade(&client));
        drop(state);
        Subscription { hub: self, client }
    }

    pub fn publish(&self, delta: &Delta) {
        for client in self.enter(Phase::Complete) {
            let view = self.view.read();
            lock(&client.backlog).note(delta, &view);
            client.news.notify_one();
        }
    }

    pub fn close(&self) {
        self.enter(Phase::Closed).iter().for_each(|client| client.news.notify_one());
    }

    fn enter(&self, phase: Phase) -> Vec<Arc<Client>> {
        let mut state = lock(&self.state);
        state.phase = phase;
        state.clients.iter().filter_map(Weak::upgrade).collect()
    }
}

pub struct Subscription {
    hub: Arc<Hub>,
    client: Arc<Client>,
}

impl Subscription {
    /// `None` once the hub is closed.
    pub async fn next(&mut self) -> Option<Change> {
        // A large snapshot shares its thread with the agent's main loop.
        consume_budget().await;
        loop {
            let phase = lock(&self.hub.state).phase;
            if phase == Phase::Closed {
                return None;
            }
            if phase == Phase::Complete
                && let Some(change) = self.take()
            {
                return Some(change);
            }
            self.client.news.notified().await;
        }
    }

    fn take(&self) -> Option<Change> {
        let view = self.hub.view.read();
        lock(&self.client.backlog).take(&view)
    }

    #[cfg(test)]
    pub fn names_held(&self) -> usize {
        let Backlog { known, round, next, .. } = &*lock(&self.client.backlog);
        known.len() + round.iter().chain([next]).map(|round| round.services.len()).sum::<usize>()
    }
}

impl Backlog {
    fn wants(&self, name: &ServiceName) -> bool {
        self.only.is_empty() || self.only.contains(name)
    }

    fn note(&mut self, delta: &Delta, view: &NodeView) {
        if !self.had_snapshot {
            return;
        }
        self.next.node |= delta.node;
        for name in &delta.services {
            if self.known.contains(name) || (self.wants(name) && view.has_service(name)) {
                self.next.services.insert(name.clone());
            } else {
                // It came and went unseen.
                self.next.services.remove(name);
            }
        }
    }

    fn take(&mut self, view: &NodeView) -> Option<Change> {
        if !mem::replace(&mut self.had_snapshot, true) {
            let services = view.service_names().filter(|name| self.wants(name)).cloned().collect();
            self.round = Some(Round { node: true, services });
        }
        if self.round.is_none() && (self.next.node || !self.next.services.is_empty()) {
            self.round = Some(mem::take(&mut self.next));
        }
        let round = self.round.as_mut()?;
        if mem::take(&mut round.node) {
            return Some(Change::Node(view.node().into()));
        }
        while let Some(name) = round.services.pop_first() {
            match view.outline(&name) {
                Some(outline) if outline.expanded_size() <= LARGEST_SERVICE => {
                    let service = message(view, outline.into());
                    self.known.insert(name);
                    return Some(Change::Service(service));
                }
                _ if self.known.remove(&name) => {
                    // If it has only grown too large, its next turn says so.
                    round.services.insert(name.clone());
                    return Some(Change::Removed((&name).into()));
                }
                Some(_) => return Some(Change::TooLarge((&name).into())),
                None => {}
            }
        }
        self.round = None;
        Some(Change::Synced(Synced {}))
    }
}

fn message(view: &NodeView, service: Service) -> proto::Service {
    let has_bare_port = service.ports.iter().any(|port| port.endpoints.is_empty());
    let ports = has_bare_port.then(|| view.slice_ports(&service.name)).flatten();
    let word = |(name, protocol)| format!("{name}/{}", format!("{protocol:?}").to_uppercase());
    let slice_ports = ports.map(|ports| proto::SlicePorts { ports: ports.into_iter().map(word).collect() });
    proto::Service { slice_ports, ..service.into() }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
