//! UDP sockets that name a destination with each datagram. The kernel holds the socket's lock during both hooks.

use shunt_common::{
    Peer, Port,
    flow::{Side, Tuple},
    service::{BackendFlags, TRANSLATIONS_KEPT, Translation, Translations},
    time,
    wire::Proto,
};

use super::{Call, PROCEED, is_for_this_path, pick, takes_new_flows, translates_connected_udp};
use crate::{
    kernel,
    maps::{self, INHERITED},
    select::Choice,
};

#[inline(always)]
pub fn send<const V6: bool>(call: &Call<V6>) -> i32 {
    if call.proto() != Proto::UDP {
        return PROCEED;
    }
    if call.is_connected() {
        // Only the peer's replies get through, so this must go the way that `connect` went.
        if let Some(translation) = call.connection()
            && translation.frontend == call.peer()
        {
            call.set_peer(&translation.backend);
        }
        return PROCEED;
    }
    let known = call.datagrams();
    if known.is_none() && !maps::config().is_some_and(|config| config.may_serve(call.peer().port, Proto::UDP)) {
        return PROCEED;
    }
    let mut choice = Choice::zeroed_for(call.peer(), Proto::UDP);
    if !is_for_this_path(call, &mut choice) {
        // From now on, replies from this address answer a datagram that was sent straight to it.
        if let Some(translation) = known.and_then(|known| latest::<BY_BACKEND>(known, &call.peer())) {
            translation.frontend = translation.backend;
        }
        return PROCEED;
    }
    if let Some(translation) = known.and_then(|known| latest::<BY_FRONTEND>(known, &call.peer())) {
        if translation.backend == translation.frontend {
            return PROCEED;
        }
        if choice.read_member(&translation.backend).contains(BackendFlags::SERVING) {
            call.set_peer(&translation.backend);
            return PROCEED;
        }
    }
    // Affinity must hold across connected and unconnected sockets, so they take the same path.
    let leave_to_packet_path = choice.frontend.affinity != 0 && !translates_connected_udp(call);
    if leave_to_packet_path || !takes_new_flows(call, &choice) || is_inherited(call) {
        return PROCEED;
    }
    if !pick(call, &mut choice) {
        return call.refuse();
    }
    if let Some(known) = call.datagrams_or_new() {
        start_flow(call, known, &choice);
    }
    PROCEED
}

#[inline(never)]
fn start_flow<const V6: bool>(call: &Call<V6>, known: &mut Translations, choice: &Choice) {
    let mut new = Translation { frontend: call.peer(), backend: choice.backend.peer() };
    // Replies from one backend for two Services could not be told apart. The packet path can, by moving a port.
    if latest::<BY_BACKEND>(known, &new.backend).is_some_and(|other| other.frontend != new.frontend) {
        new.backend = new.frontend;
    }
    let index = kernel::opaque(known.made) as usize % TRANSLATIONS_KEPT;
    // Overwriting could hide a reply that is still on its way, so the packet path takes the overflow if it can.
    let is_full = known.made >= TRANSLATIONS_KEPT as u64;
    if is_full && !translates_connected_udp(call) {
        return;
    }
    if let Some(slot) = known.ring.get_mut(index) {
        *slot = new;
        known.made += 1;
        call.set_peer(&new.backend);
    }
}

#[inline(always)]
pub fn receive<const V6: bool>(call: &Call<V6>) -> i32 {
    let translation = if call.is_connected() {
        call.connection().filter(|translation| translation.backend == call.peer())
    } else {
        call.datagrams().and_then(|known| latest::<BY_BACKEND>(known, &call.peer()))
    };
    if let Some(translation) = translation {
        call.set_peer(&translation.frontend);
    }
    PROCEED
}

const BY_FRONTEND: bool = false;
const BY_BACKEND: bool = true;

#[inline(never)]
fn latest<'a, const BACKEND: bool>(known: &'a mut Translations, peer: &Peer) -> Option<&'a mut Translation> {
    for age in 1..=TRANSLATIONS_KEPT as u64 {
        let index = kernel::opaque(known.made.checked_sub(age)?) as usize % TRANSLATIONS_KEPT;
        let translation = known.ring.get(index)?;
        let candidate = if BACKEND { &translation.backend } else { &translation.frontend };
        if candidate.port == peer.port && candidate.addr == peer.addr {
            return known.ring.get_mut(index);
        }
    }
    None
}

/// The socket was already talking to this frontend through kube-proxy. Its source address is not chosen yet.
#[inline(never)]
fn is_inherited<const V6: bool>(call: &Call<V6>) -> bool {
    let (frontend, port): (Peer, Port) = (call.peer(), call.source().port);
    let key = Tuple::new(Peer::new(frontend.addr.unspecified(), port), frontend, Proto::UDP, Side::INGRESS);
    maps::find(&INHERITED, &key).is_some_and(|flow| {
        let now = kernel::now();
        time::since(now, flow.expires_at) != 0 && {
            flow.expires_at = now.wrapping_add(time::seconds(120));
            true
        }
    })
}
