//! Keeps a translated UDP socket's datagrams going to its backend, and hides that backend in what it receives.
//!
//! Only `--connected-udp socket` makes new translations. An unconnected socket may have some from layout 1 or 2, and
//! keeps each while its backend serves. The kernel holds the socket's lock during both hooks.

use shunt_common::{
    AddrPort,
    policy::socket::Socket,
    service::{BackendFlags, FrontendFlags, OverflowKey, TRANSLATIONS_KEPT, Translation, Translations},
    wire::Proto,
};

use super::{
    call::{Call, PROCEED},
    choose,
};
use crate::{
    kernel,
    maps::{BpfMap, UDP_OVERFLOW},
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
    let Some(known) = call.datagrams() else { return PROCEED };
    let mut choice = choose::begin(call);
    // Source ranges apply to a flow that is older than they are, too.
    if !choose::find_frontend(call, &mut choice) || choice.frontend.has(FrontendFlags::SOURCE_RANGES) {
        // From now on, replies from this address answer a datagram that was sent straight to it.
        if let Some(translation) = recall::<BY_BACKEND, V6>(call, known, &call.address()) {
            translation.frontend = translation.backend;
        }
    } else if let Some(translation) = recall::<BY_FRONTEND, V6>(call, known, &call.address()) {
        if choice.read_member(&translation.backend).contains(BackendFlags::SERVING) {
            call.set_address(&translation.backend);
        } else {
            translation.backend = translation.frontend;
        }
    }
    PROCEED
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

/// The latest translation that has this frontend or backend.
#[inline(never)]
fn recall<'a, const BACKEND: bool, const V6: bool>(
    call: &Call<V6>,
    known: &'a mut Translations,
    address: &AddrPort,
) -> Option<&'a mut Translation> {
    if known.made >= TRANSLATIONS_KEPT as u64
        && let Some(translation) =
            UDP_OVERFLOW.find(&OverflowKey { cookie: call.cookie(), is_backend: BACKEND.into(), address: *address })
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
