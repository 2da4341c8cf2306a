//! Ends a flow that is over, whose backend is no longer fit for it, or that must now take another way.

use shunt_common::{
    conntrack::Queue,
    flow::{Action, FlowFlags, Tuple},
    policy::packet as policy,
    report::Reason,
    routing::RoutingFlags,
    service::{BackendFlags, FrontendFlags},
    time::Ticks,
};

use super::{
    headers::{Flags, Packet},
    stop::{Staged, Stop},
    track::{Finding, Flow},
};
use crate::{
    conntrack::table,
    maps::{self, Maps},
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
    /// It skipped the stack. The next one crosses it, with the same backend and source port.
    Rerouted,
    /// Its backend has not answered. It goes on only if there is no better one.
    Unanswered,
}

#[inline(always)]
pub fn flow(packet: &Packet, flow: &Flow, finding: Finding, choice: &mut Choice, now: Ticks) -> Staged<Outcome> {
    if finding != Finding::Current || packet.has(Flags::ENCAPSULATED) {
        let outcome = judge(packet, flow, finding, choice)?;
        if outcome != Outcome::Kept {
            return Ok(outcome);
        }
    }
    let skips_stack = flow.rule.action == Action::ROUTE && !packet.has(Flags::RELATED);
    if skips_stack && Maps::get().is_some_and(|maps| policy::must_cross_stack(&maps, &flow.rule)) {
        dismantle(&packet.tuple, now);
        return Ok(Outcome::Rerouted);
    }
    Ok(Outcome::Kept)
}

#[inline(always)]
fn judge(packet: &Packet, flow: &Flow, mut finding: Finding, choice: &mut Choice) -> Staged<Outcome> {
    let (rule, is_stalled) = (&flow.rule, finding == Finding::NeedsPresent);
    match finding {
        Finding::Foreign => return Err(Stop::PASS),
        Finding::Forged => return Err(Stop::drop(Reason::FORGED_SOURCE)),
        _ => {}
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
    let wanted = match finding {
        Finding::Current => return Ok(Outcome::Kept),
        Finding::NeedsServing => BackendFlags::SERVING,
        Finding::NeedsSelected | Finding::Unanswered => BackendFlags::IN_CLUSTER_SET | BackendFlags::IN_LOCAL_SET,
        Finding::NeedsPresent => Choice::PRESENT,
        _ => BackendFlags::empty(),
    };
    if !wanted.is_empty() && is_backend_fit(&packet.tuple, flow, wanted, choice) {
        let may_move = finding == Finding::Unanswered
            && choice.frontend.has(FrontendFlags::FAILOVER)
            && !packet.has(Flags::ENCAPSULATED);
        return Ok(if may_move { Outcome::Unanswered } else { Outcome::Kept });
    }
    table::remove(&packet.tuple);
    if is_stalled {
        return Err(Stop::reject(Reason::BACKEND_GONE));
    }
    Ok(if finding == Finding::Contested { Outcome::Contested } else { Outcome::Absent })
}

/// The flow's address is still its Service's, and its backend has one of the `wanted` flags there.
#[inline(never)]
fn is_backend_fit(tuple: &Tuple, flow: &Flow, wanted: BackendFlags, choice: &mut Choice) -> bool {
    choice.begin(tuple);
    (if flow.rule.has(FlowFlags::NODE_PORT) { choice.find_node_port() } else { choice.find_frontend() })
        // A connection that is merely slow may outlive its Service's hold on the address.
        && (choice.frontend.id == flow.service || wanted == Choice::PRESENT)
        && choice.read_member(&flow.rule.backend()).intersects(wanted)
}

/// Frees the key for the rerouted flow. Unless netfilter is to masquerade that, the reply's entry serves until the new
/// SNAT stage takes its place; if that never happens, its ticket removes it.
#[inline(never)]
fn dismantle(key: &Tuple, now: Ticks) {
    let Some(original) = table::find(key) else { return };
    let reply_key = original.rule.to.reversed();
    if let Some(reply) = table::find(&reply_key).filter(|reply| reply.rule.points_to(key)) {
        reply.rule.flags |= FlowFlags::ORPHAN;
        let is_wanted = !maps::routing().flags.contains(RoutingFlags::NETFILTER_SNAT);
        if !(is_wanted && table::enqueue(&reply_key, reply, Queue::RECENT, now)) {
            table::delete(&reply_key);
        }
    }
    if table::retire(original) {
        table::delete(key);
    }
}
