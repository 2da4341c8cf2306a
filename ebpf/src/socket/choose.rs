//! Chooses a backend for the address that a call names.

use bytemuck::Zeroable;
use shunt_common::{
    flow::{Path, Side, Tuple},
    node::AGENT_SOCKET_PRIORITY,
    policy::socket::Socket,
    report::{Event, Reason},
    service::{FrontendKey, FrontendKind},
};

use super::call::Call;
use crate::{kernel, report, select::Choice};

#[inline(always)]
pub fn begin<const V6: bool>(call: &Call<V6>) -> Choice {
    let (address, mut choice) = (call.address(), Choice::blank());
    (choice.key, choice.inside) = (FrontendKey::new(address.addr, address.port, call.proto()), true);
    choice
}

/// Finds the frontend, if the address is one for this socket.
#[inline(always)]
pub fn find_frontend<const V6: bool>(call: &Call<V6>, choice: &mut Choice) -> bool {
    choice.find_frontend() && {
        choice.client.head = call.netns();
        let is_pods_loopback = call.address().addr.is_loopback() && !call.is_on_host();
        !is_pods_loopback
            && (call.priority() != AGENT_SOCKET_PRIORITY || choice.frontend.kind == FrontendKind::CLUSTER_IP)
    }
}

/// Chooses the backend, or returns why there is none.
#[inline(always)]
pub fn pick(choice: &mut Choice) -> Option<Reason> {
    Some(Reason(shunt_pick(choice) as u8)).filter(|reason| reason.0 != 0)
}

/// Global, so that the verifier sees the choice as plain memory. On the stack it would track each field through the
/// nested loops, which takes Linux 6.12 minutes.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shunt_pick(choice: *mut Choice) -> u32 {
    // SAFETY: it is null or a reference.
    let choice = unsafe { kernel::used(choice).as_mut() };
    choice.map_or(Err(Reason::MAPS_INCONSISTENT), Choice::pick).err().map_or(0, |reason| reason.0.into())
}

#[inline(never)]
pub fn report<const V6: bool>(call: &Call<V6>, choice: &Choice, path: Path, reason: Reason) {
    let mut event = Event {
        tuple: Tuple::new(call.source(), call.address(), choice.key.proto, Side::EGRESS),
        backend: choice.backend.address(),
        id: choice.frontend.id,
        path,
        reason,
        ..Event::zeroed()
    };
    if report::may_be_monitored() {
        (event.socket, event.netns) = (call.cookie(), call.netns());
    }
    report::event(&event);
}
