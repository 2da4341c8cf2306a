//! Keeps each backend's [`Health`], for both paths.

use shunt_common::{
    health::{ClientId, Handshake, Health, Watch, WatchFlags},
    service::MemberKey,
    time::{self, Ticks},
};

use crate::{
    kernel,
    maps::{self, HEALTH, Table},
};

/// A record is too large for the stack.
static BLANK: [u64; size_of::<Health>() / 8] = [0; _];

/// `None` if the map is full. The backend is then served with no record.
#[inline(always)]
pub fn find_or_make(backend: &MemberKey) -> Option<&'static mut Health> {
    let health = HEALTH.find(backend).or_else(|| {
        HEALTH.put_new(backend, bytemuck::cast_ref(&BLANK));
        HEALTH.find(backend)
    })?;
    if health.serial == 0 {
        kernel::compare_exchange(&mut health.serial, 0, kernel::random() | 1);
    }
    Some(health)
}

#[inline(always)]
pub fn count_new_flow(backend: &MemberKey) -> Option<&'static mut Health> {
    let health = find_or_make(backend)?;
    kernel::increment_shared(&mut health.new_flows);
    Some(health)
}

/// Counts the DSR flows that have turned out to be refused.
#[inline(always)]
pub fn judge_silence(health: &mut Health) {
    if health.silent != 0 {
        let refused = health.judge_silence(maps::now());
        kernel::increase_shared(&mut health.refusals, refused.into());
    }
}

/// Counts the flow as active, unless it is counted.
#[inline(always)]
pub fn activate(health: &mut Health, watch: &mut Watch) {
    if kernel::compare_exchange(&mut watch.counted_in, 0, health.serial) {
        kernel::add_shared(&mut health.active, 1);
    }
}

/// Takes the flow off the count, if it is on it.
#[inline(always)]
pub fn deactivate(backend: &MemberKey, watch: &mut Watch) {
    let serial = kernel::exchange(&mut watch.counted_in, 0);
    if serial != 0
        && let Some(health) = HEALTH.find(backend).filter(|health| health.serial == serial)
    {
        kernel::add_shared(&mut health.active, -1);
    }
}

/// One flow's attempt to connect.
pub struct Attempt {
    pub client: ClientId,
    pub opened_at: Ticks,
    pub now: Ticks,
}

impl Attempt {
    /// Records what a packet or a socket has shown. Returns it if it is news: a timeout must be overdue, and a flow
    /// fails only once.
    #[inline(always)]
    pub fn conclude(&self, health: &mut Health, watch: &mut Watch, seen: Handshake) -> Handshake {
        let (waited, has_failed) = (time::since(self.opened_at, self.now), watch.flags.contains(WatchFlags::FAILED));
        if seen != Handshake::TIMEOUT {
            watch.flags |= WatchFlags::SETTLED;
        }
        if seen == Handshake::CONNECTED {
            health.succeed(waited, self.now);
            return seen;
        }
        if has_failed || seen == Handshake::TIMEOUT && !health.is_overdue(waited, self.now) {
            return Handshake::UNKNOWN;
        }
        watch.flags |= WatchFlags::FAILED;
        kernel::increment_shared(if seen == Handshake::TIMEOUT { &mut health.timeouts } else { &mut health.refusals });
        health.fail(seen, 1, self.client, self.now);
        seen
    }
}
