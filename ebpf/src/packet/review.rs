//! Ends a flow that is over, or whose backend or source address is no longer fit for it.

use shunt_common::{
    Addr,
    failover::{self, Conviction},
    flow::{Action, FlowFlags, Path},
    report::Reason,
    service::BackendFlags,
};

use super::{
    headers::{Flags, Packet},
    stop::{Staged, Stop},
    track::{Finding, Flow},
};
use crate::{
    conntrack::table,
    maps::{self, BpfMap, EJECTED},
    select::Choice,
};

/// What became of the packet's flow.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// It goes on.
    Kept,
    /// There is none, or none any more.
    Absent,
    /// The next one must not have its source port.
    Contested,
}

#[inline(always)]
pub fn flow(packet: &Packet, flow: &Flow, mut finding: Finding, choice: &mut Choice) -> Staged<Outcome> {
    let (rule, is_stalled) = (&flow.rule, finding == Finding::NeedsPresent);
    match finding {
        Finding::Foreign => return Err(Stop::PASS),
        Finding::Forged => return Err(Stop::drop(Reason::FORGED_SOURCE)),
        _ => {}
    }
    let is_masqueraded =
        matches!(rule.path, Path::SNAT | Path::DIRECT) && !rule.is_reply() && rule.to.src != packet.tuple.src;
    if is_masqueraded && !maps::is_own_address(&rule.to.src) {
        finding = Finding::Over;
    }
    if packet.has(Flags::ENCAPSULATED) {
        // An encapsulated packet is only ever a client's, and is never sent on to a third node.
        if rule.is_reply() || !rule.path.is_to_frontend() {
            return Err(Stop::PASS);
        }
        let is_named = rule.backend() == packet.named_backend || packet.has(Flags::RELATED);
        let ends_here = rule.action == Action::PASS || rule.has(FlowFlags::DIRECT);
        if !ends_here || !is_named && packet.has(Flags::OPENS) {
            finding = Finding::Over;
        } else if !is_named && finding == Finding::Current {
            // In mid-stream, this node's memory beats the entry node's guess.
            finding = Finding::NeedsPresent;
        }
    }
    let is_kept = match finding {
        Finding::Current => true,
        Finding::NeedsServing | Finding::NeedsSelected | Finding::NeedsPresent => {
            is_backend_fit(packet, flow, finding, choice)
        }
        _ => false,
    };
    if is_kept {
        return Ok(Outcome::Kept);
    }
    table::remove(&packet.tuple);
    if is_stalled {
        return Err(Stop::reject(Reason::BACKEND_GONE));
    }
    Ok(if finding == Finding::Contested { Outcome::Contested } else { Outcome::Absent })
}

#[inline(never)]
fn is_backend_fit(packet: &Packet, flow: &Flow, finding: Finding, choice: &mut Choice) -> bool {
    choice.begin(&packet.tuple);
    let is_found = if flow.rule.has(FlowFlags::NODE_PORT) { choice.find_node_port() } else { choice.find_frontend() };
    let flags = if is_found { choice.read_member(&flow.rule.backend()) } else { BackendFlags::empty() };
    if finding == Finding::NeedsPresent {
        // A connection that is merely slow may outlive its Service's hold on the address, and its backend's readiness.
        let is_lost = flags.is_empty() && matches!(flow.rule.path, Path::DSR_ENTRY | Path::DSR_BACKEND);
        return flags.contains(BackendFlags::SERVING) || !(is_lost || is_dead(&flow.rule.to.dst));
    }
    let wanted = if finding == Finding::NeedsServing { BackendFlags::SERVING } else { BackendFlags::IN_ANY_SET };
    // For an encapsulated packet, the entry node has decided.
    choice.frontend.id == flow.service
        && flags.intersects(wanted)
        && (packet.has(Flags::ENCAPSULATED) || !choice.is_ejected())
}

#[inline(never)]
fn is_dead(addr: &Addr) -> bool {
    EJECTED.find(&failover::whole(*addr)).is_some_and(|ejection| ejection.conviction(maps::now()) != Conviction::None)
}
