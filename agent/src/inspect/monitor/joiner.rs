//! Holds a new TCP connection's event back until its sequels have told the client's address and how the handshake went.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use shunt_common::{
    Addr, AddrPort,
    health::Handshake,
    report::{Event, Reason},
    wire::Proto,
};

/// A timeout shows after a second. A DSR entry node never hears of a refusal.
const HANDSHAKE_WAIT: Duration = Duration::from_millis(1500);
const MOST_NAMESPACES: usize = 10_000;

pub struct Seen {
    pub event: Event,
    pub time: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Socket(u64),
    Flow(AddrPort, AddrPort),
}

impl Key {
    fn of(event: &Event) -> Self {
        match event.socket {
            0 => Self::Flow(event.tuple.source(), event.tuple.destination()),
            cookie => Self::Socket(cookie),
        }
    }
}

/// When an event is let go, and a number to tell those of one instant apart.
type Turn = (Instant, u64);

#[derive(Default)]
pub struct Joiner {
    waiting: BTreeMap<Turn, Seen>,
    turns: HashMap<Key, Turn>,
    count: u64,
    /// By network namespace, and whether it is IPv4. A socket that is refused at once never gets an address.
    pod_addresses: HashMap<(u64, bool), Addr>,
}

impl Joiner {
    /// Returns the events that are complete or have waited long enough; with `is_last`, all.
    pub fn join(&mut self, events: Vec<Event>, now: Instant, is_last: bool) -> Vec<Seen> {
        let mut ready = Vec::new();
        for event in events {
            if event.is_sequel != 0 {
                ready.extend(self.complete(&event));
                continue;
            }
            ready.extend(self.release(Key::of(&event)));
            let seen = Seen { event: Event { handshake: Handshake::UNKNOWN, ..event }, time: Timestamp::now() };
            if event.reason == Reason(0) && event.tuple.proto == Proto::TCP && event.path.is_to_frontend() {
                self.count += 1;
                self.turns.insert(Key::of(&event), (now + HANDSHAKE_WAIT, self.count));
                self.waiting.insert((now + HANDSHAKE_WAIT, self.count), seen);
            } else {
                ready.push(seen);
            }
        }
        while let Some((_, seen)) = self.waiting.first_key_value().filter(|((due, _), _)| is_last || *due <= now) {
            ready.extend(self.release(Key::of(&seen.event)));
        }
        ready.iter_mut().for_each(|seen| self.name_pod(&mut seen.event));
        ready
    }

    fn release(&mut self, key: Key) -> Option<Seen> {
        self.waiting.remove(&self.turns.remove(&key)?)
    }

    fn complete(&mut self, sequel: &Event) -> Option<Seen> {
        let Seen { event, .. } = self.waiting.get_mut(self.turns.get(&Key::of(sequel))?)?;
        (event.tuple.src, event.tuple.src_port, event.handshake) =
            (sequel.tuple.src, sequel.tuple.src_port, sequel.handshake);
        (sequel.handshake != Handshake::UNKNOWN).then(|| self.release(Key::of(sequel))).flatten()
    }

    fn name_pod(&mut self, event: &mut Event) {
        let (key, source) = ((event.netns, event.tuple.dst.is_v4()), &mut event.tuple.src);
        if event.socket == 0 {
            return;
        }
        if source.is_unspecified() {
            *source = self.pod_addresses.get(&key).copied().unwrap_or(*source);
        } else {
            if self.pod_addresses.len() >= MOST_NAMESPACES {
                self.pod_addresses.clear();
            }
            self.pod_addresses.insert(key, *source);
        }
    }
}
