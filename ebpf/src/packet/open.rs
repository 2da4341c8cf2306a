//! Stores a new flow, on a source port that no other flow has.

use shunt_common::{
    flow::{Action, FlowFlags, Path, Rule},
    report::Reason,
    tcp::Half,
    time,
};

use super::{
    Stage,
    skb::Skb,
    state::{Marks, State},
    tables,
};
use crate::{
    kernel::{self, AGAIN, STOP},
    maps::{self, Table},
};

const PORT_ATTEMPTS: u32 = 128;
/// The first attempts want a tuple that has not been used lately, by anyone: the backend may still remember it.
const CHOOSY_ATTEMPTS: u32 = 8;
/// Set in what [`occupant`] returns for any live entry.
const OCCUPIED: FlowFlags = FlowFlags::from_bits_retain(1 << 15);

/// Stores the flow that `s.rule` describes. `s.reply` has the reply's action and MACs.
#[inline(always)]
pub fn flow(skb: Skb, s: &mut State) -> Stage {
    let Some(table) = tables::recent_table() else { return Err(s.drop(skb, Reason::KERNEL_REFUSED)) };
    if s.rule.action != Action::WRAP {
        let action = s.reply.rule.action;
        s.reply.rule = Rule { to: s.key.reversed(), action, flags: s.rule.flags | FlowFlags::REPLY, ..s.rule };
        kernel::repeat(PORT_ATTEMPTS, s, try_port);
        if !s.has(Marks::HAS_RULE) {
            return Err(s.drop(skb, Reason::PORTS_EXHAUSTED));
        }
    }
    s.entry.flow.rule = s.rule;
    s.entry.flow.half = Half::starting_with(&s.segment, s.now);
    tables::set_hint(&s.key, s.now);
    if s.rule.flags.contains(FlowFlags::MASQUERADE) {
        // So that the second stage looks for this one.
        s.spare = s.rule.delivered();
        tables::set_hint(&s.spare, s.now);
    }
    if table.put_new(&s.key, &s.entry.flow) {
        if s.rule.path != Path::MASQUERADE {
            s.report(skb, Reason(0));
        }
        return Ok(());
    }
    // Another CPU was quicker with another packet of this flow.
    let Some(winner) = table.find(&s.key) else { return Err(s.drop(skb, Reason::KERNEL_REFUSED)) };
    if s.rule.action != Action::WRAP && !tables::points_back(winner, &s.other) {
        table.delete(&s.other);
    }
    s.rule = winner.rule;
    Ok(())
}

/// Tries to store the reply's entry, which claims the translated tuple.
extern "C" fn try_port(attempt: u32, s: &mut &mut State) -> u64 {
    let Some(config) = maps::config() else { return STOP };
    let is_moved = s.has(Marks::MOVE_PORT);
    s.mark(Marks::MOVE_PORT);
    if is_moved {
        s.rule.to.src_port = config.snat_port(kernel::random());
    }
    s.other = s.rule.to.reversed();
    if is_moved
        && (s.rule.to.src_port == config.dsr_port || attempt < CHOOSY_ATTEMPTS && tables::may_be_taken(&s.other))
    {
        return AGAIN;
    }
    if !occupant(s).is_empty() || !tables::recent_table().is_some_and(|table| table.put_new(&s.other, &s.reply)) {
        return AGAIN;
    }
    tables::set_hint(&s.other, s.now);
    s.mark(Marks::HAS_RULE);
    STOP
}

/// The flags of the live entry at `s.other`, never empty; or empty, after removing a flow there that is over.
#[inline(never)]
pub fn occupant(s: &mut State) -> FlowFlags {
    let (rule, is_over) = if let Some(flow) = tables::established(&s.other) {
        s.spare = flow.rule.to.reversed();
        (&flow.rule, tables::established(&s.spare).is_none_or(|partner| flow.half.is_closed(&partner.half)))
    } else if let Some(flow) = tables::recent(&s.other) {
        s.spare = flow.rule.to.reversed();
        let is_over = match tables::recent(&s.spare).filter(|partner| tables::points_back(partner, &s.other)) {
            Some(partner) => flow.half.is_closed(&partner.half) || flow.has_lapsed(&partner.half, s.now),
            // Its partner was evicted, or another CPU is about to store it.
            None => time::since(flow.half.seen_at, s.now) > time::seconds(1),
        };
        (&flow.rule, is_over)
    } else {
        return FlowFlags::empty();
    };
    // A wrapped flow never has a partner, and claims no translated tuple.
    if is_over && rule.action != Action::WRAP {
        tables::forget(&s.other);
        return FlowFlags::empty();
    }
    rule.flags | OCCUPIED
}
