//! UDP sockets that name a destination with each datagram. The kernel holds the socket's lock during both hooks.
//!
//! A socket's storage has room for a few translations. The packet path takes the rest, or else a shared LRU does.

use shunt_common::{
    AddrPort,
    flow::{Side, Tuple},
    policy::socket::Socket,
    report::Reason,
    service::{BackendFlags, FrontendFlags, OverflowKey, TRANSLATIONS_KEPT, Translation, Translations},
    time,
    wire::Proto,
};

use super::{
    call::{Call, PROCEED},
    choose,
};
use crate::{
    health, kernel,
    maps::{self, CONFIG, INHERITED, Table, UDP_OVERFLOW},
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
            && translation.frontend == call.address()
        {
            call.set_address(&translation.backend);
        }
        return PROCEED;
    }
    let known = call.datagrams();
    if known.is_none() && !CONFIG.get(0).is_some_and(|config| config.may_serve(call.address().port, Proto::UDP)) {
        return PROCEED;
    }
    let is_full = known.as_deref().is_some_and(is_full);
    let mut choice = choose::begin(call);
    // Source ranges apply to a flow that is older than they are, too.
    if !choose::find_frontend(call, &mut choice) || choice.frontend.has(FrontendFlags::SOURCE_RANGES) {
        // From now on, replies from this address answer a datagram that was sent straight to it.
        if let Some(translation) = known.and_then(|known| recall::<BY_BACKEND, V6>(call, known, &call.address())) {
            translation.frontend = translation.backend;
        }
        return PROCEED;
    }
    if let Some(translation) = known.and_then(|known| recall::<BY_FRONTEND, V6>(call, known, &call.address())) {
        if translation.backend == translation.frontend {
            return PROCEED;
        }
        if choice.read_member(&translation.backend).contains(BackendFlags::SERVING) {
            call.set_address(&translation.backend);
            return PROCEED;
        }
    }
    if is_full && !choose::translates_connected_udp(call)
        || !choose::is_for_this_path(call, &choice, false)
        || is_inherited(call)
    {
        return PROCEED;
    }
    let reason = choose::pick(&mut choice);
    if reason.is_some() || call.datagrams_or_new().is_some_and(|known| start_flow(call, known, &choice)) {
        choose::report(call, &choice, reason.unwrap_or(Reason(0)));
        if reason.is_none() {
            health::count_new_flow(choice.member_key());
        }
    }
    if reason.is_some() { call.reject() } else { PROCEED }
}

/// Returns whether the socket hooks translate the flow.
#[inline(never)]
fn start_flow<const V6: bool>(call: &Call<V6>, known: &mut Translations, choice: &Choice) -> bool {
    let mut new = Translation { frontend: call.address(), backend: choice.backend.address() };
    // Replies from one backend for two Services could not be told apart. The packet path can, by moving a port.
    if recall::<BY_BACKEND, V6>(call, known, &new.backend).is_some_and(|other| other.frontend != new.frontend) {
        new.backend = new.frontend;
    }
    if let Some(slot) = known.ring.get_mut(kernel::opaque(known.made) as usize) {
        *slot = new;
        known.made += 1;
    } else {
        UDP_OVERFLOW.put(&overflow_key::<BY_BACKEND, V6>(call, &new.backend), &new);
        UDP_OVERFLOW.put(&overflow_key::<BY_FRONTEND, V6>(call, &new.frontend), &new);
    }
    call.set_address(&new.backend);
    new.backend != new.frontend
}

#[inline(always)]
pub fn receive<const V6: bool>(call: &Call<V6>) -> i32 {
    let translation = if call.is_connected() {
        call.connection().filter(|translation| translation.backend == call.address())
    } else {
        call.datagrams().and_then(|known| recall::<BY_BACKEND, V6>(call, known, &call.address()))
    };
    if let Some(translation) = translation {
        call.set_address(&translation.frontend);
    }
    PROCEED
}

const BY_FRONTEND: bool = false;
const BY_BACKEND: bool = true;

#[inline(always)]
fn is_full(known: &Translations) -> bool {
    known.made >= TRANSLATIONS_KEPT as u64
}

#[inline(always)]
fn overflow_key<const BACKEND: bool, const V6: bool>(call: &Call<V6>, address: &AddrPort) -> OverflowKey {
    OverflowKey { cookie: call.cookie(), is_backend: BACKEND.into(), address: *address }
}

/// The latest translation that has this frontend or backend.
#[inline(never)]
fn recall<'a, const BACKEND: bool, const V6: bool>(
    call: &Call<V6>,
    known: &'a mut Translations,
    address: &AddrPort,
) -> Option<&'a mut Translation> {
    if is_full(known)
        && let Some(translation) = UDP_OVERFLOW.find(&overflow_key::<BACKEND, V6>(call, address))
    {
        return Some(translation);
    }
    for age in 1..=TRANSLATIONS_KEPT as u64 {
        let index = kernel::opaque(known.made.checked_sub(age)?) as usize % TRANSLATIONS_KEPT;
        let translation = known.ring.get(index)?;
        let candidate = if BACKEND { &translation.backend } else { &translation.frontend };
        if candidate.port == address.port && candidate.addr == address.addr {
            return known.ring.get_mut(index);
        }
    }
    None
}

/// The socket was already talking to this frontend through kube-proxy. Its source address is not chosen yet.
#[inline(never)]
fn is_inherited<const V6: bool>(call: &Call<V6>) -> bool {
    let frontend = call.address();
    let client = AddrPort::new(frontend.addr.unspecified(), call.source().port);
    maps::find(&INHERITED, &Tuple::new(client, frontend, Proto::UDP, Side::INGRESS)).is_some_and(|flow| {
        let now = maps::now();
        flow.is_current(now) && {
            flow.expires_at = now.wrapping_add(time::seconds(120));
            true
        }
    })
}
