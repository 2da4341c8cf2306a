//! Warnings about Services and the node, each given once in a while however often it is found.

use std::{
    collections::{HashSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use crate::{Delta, NodeView, ServiceName};

/// As long as the API server keeps an Event by default.
const QUIET: Duration = Duration::from_secs(3600);

pub enum Subject {
    Service { name: ServiceName, uid: String },
    Node(String),
}

pub struct Warning {
    /// The same on every node that finds the same fault.
    pub id: u64,
    pub subject: Subject,
    pub reason: String,
    pub message: String,
}

pub struct Warnings {
    recent: Mutex<Recent>,
    events: Option<mpsc::Sender<Warning>>,
}

impl Warnings {
    pub fn new(events: Option<mpsc::Sender<Warning>>) -> Self {
        Self { recent: Mutex::default(), events }
    }

    pub fn give(&self, service: &ServiceName, uid: Option<&str>, reason: &str, message: &str) {
        let Some(id) = self.fresh_id((service, uid, reason, message)) else { return };
        tracing::warn!(service = service.as_str(), reason, "{message}");
        if let Some(uid) = uid {
            self.post(id, Subject::Service { name: service.clone(), uid: uid.into() }, reason, message);
        }
    }

    /// Tells what is wrong with the Services that changed.
    pub fn give_about_changes(&self, view: &NodeView, delta: &Delta) {
        for name in &delta.services {
            for (reason, message) in view.problems(name) {
                self.give(name, view.uid(name), reason, &message);
            }
        }
    }

    pub fn give_about_node(&self, node: &str, reason: &str, message: &str) {
        let Some(id) = self.fresh_id((node, reason, message)) else { return };
        tracing::warn!(reason, "{message}");
        self.post(id, Subject::Node(node.into()), reason, message);
    }

    /// `None` if the same warning was given lately.
    fn fresh_id(&self, warning: impl Hash) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        warning.hash(&mut hasher);
        let id = hasher.finish();
        self.recent.lock().unwrap_or_else(PoisonError::into_inner).admit(id, Instant::now()).then_some(id)
    }

    fn post(&self, id: u64, subject: Subject, reason: &str, message: &str) {
        if let Some(events) = &self.events {
            // With the queue full, the log line has to do.
            _ = events.try_send(Warning { id, subject, reason: reason.into(), message: message.into() });
        }
    }
}

#[derive(Default)]
struct Recent {
    ids: HashSet<u64>,
    oldest_first: VecDeque<(Instant, u64)>,
}

impl Recent {
    fn admit(&mut self, id: u64, now: Instant) -> bool {
        while let Some((_, expired)) = self.oldest_first.pop_front_if(|(given, _)| now - *given >= QUIET) {
            self.ids.remove(&expired);
        }
        let fresh = self.ids.insert(id);
        if fresh {
            self.oldest_first.push_back((now, id));
        }
        fresh
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_waits_out_the_quiet_time() {
        let (mut recent, start) = (Recent::default(), Instant::now());
        assert!(recent.admit(1, start));
        assert!(recent.admit(2, start));
        assert!(!recent.admit(1, start + QUIET / 2));
        assert!(recent.admit(1, start + QUIET));
        assert_eq!(recent.ids.len(), 1);
    }
}
