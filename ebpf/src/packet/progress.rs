//! Keeps the [`Progress`] of each TCP connection that has asked for shortcuts.
//!
//! Both directions are seen at the device that leads to the client, where their tuples are each other's reverse.

use shunt_common::{
    flow::{Side, Tuple},
    progress::{Consequence, Progress, passes_milestone},
    service::BackendFlags,
    shortcut::Shortcut,
    tcp::{Segment, TcpFlags},
};

use super::headers::Packet;
use crate::{
    maps::{self, BpfMap, PERMIT_REQUESTS, PROGRESS},
    select::Choice,
};

#[inline(always)]
fn client_of(tuple: &Tuple) -> Tuple {
    let mut client = if tuple.side == Side::INGRESS { *tuple } else { tuple.reversed() };
    client.side = Side::INGRESS;
    client
}

#[inline(always)]
pub fn find(client: &Tuple) -> Option<&'static mut Progress> {
    PROGRESS.find(&client.digest()).filter(|progress| progress.client.is(client))
}

/// Whether [`note`] could have anything to do.
#[inline(always)]
pub fn may_concern(packet: &Packet) -> bool {
    let segment = &packet.segment;
    (segment.has(TcpFlags::FIN | TcpFlags::RST) || packet.is_ingress() && segment.opens() || passes_milestone(segment))
        && PROGRESS.find(&client_of(&packet.tuple).digest()).is_some()
}

/// Returns whether the packet may go on.
#[inline(always)]
pub fn note(packet: &Packet, client: &mut Tuple, choice: &mut Choice) -> bool {
    *client = client_of(&packet.tuple);
    let (Some(progress), now) = (find(client), maps::now()) else { return true };
    let consequence = if !packet.segment.opens() {
        progress.note(!packet.is_ingress(), &packet.segment, now)
    } else if progress.is_just_reset(now) && has_lost_its_place(progress, choice) {
        // Until the agent has closed the old entry, netfilter would send this SYN to that backend.
        return false;
    } else {
        Consequence::Forget
    };
    match consequence {
        Consequence::None => {}
        Consequence::TellAgent => tell_agent(client),
        Consequence::Forget => drop(PROGRESS.delete(&client.digest())),
    }
    true
}

/// Whether the connection's frontend would give its backend no new one.
#[inline(always)]
fn has_lost_its_place(progress: &Progress, choice: &mut Choice) -> bool {
    choice.begin(&progress.client);
    choice.find_frontend()
        && (!choice.read_member(&choice.frontend.member_at(progress.backend)).intersects(BackendFlags::IN_ANY_SET)
            || choice.is_ejected())
}

/// For a segment that XDP forwards, and that so meets neither hook.
#[inline(always)]
pub fn note_forwarded(segment: &Segment, shortcut: &Shortcut) {
    if !passes_milestone(segment) {
        return;
    }
    if let Some(progress) = find(&shortcut.key) {
        progress.senders[0].follow(segment.seq);
    } else if let Some(progress) = find(&client_of(&shortcut.to)) {
        progress.senders[1].follow(segment.seq);
    }
}

#[inline(always)]
pub fn tell_agent(client: &Tuple) {
    // With a full ring, a busy flow asks again later, and the entry of one that is reset expires.
    let _ = PERMIT_REQUESTS.output(client, 0);
}
