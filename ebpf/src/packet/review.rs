//! Ends a flow that is over, or whose backend or source address is no longer fit for it.

use shunt_common::{
    flow::{Action, FlowFlags, Path, Tuple},
    report::Reason,
    service::{BackendFlags, FrontendFlags},
};

use super::{
    headers::{Flags, Packet},
    stop::{Staged, Stop},
    track::{Finding, Flow},
};
use crate::{conntrack::table, maps, select::Choice};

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
    /// Its backend has not answered. It goes on only if there is no better one.
    Unanswered,
}

impl Outcome {
    #[inline(always)]
    pub fn from_word(word: u8) -> Self {
        [Self::Kept, Self::Contested, Self::Unanswered]
            .into_iter()
            .find(|one| *one as u8 == word)
            .unwrap_or(Self::Absent)
    }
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
            && !packet.has(Flags::ENCAPSULATED)
            // Two backends would get its data.
            && packet.segment.payload == 0;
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
