//! Removes flows that have expired, and evicts others when room is short.
//!
//! Each new flow does a little of this work, so the table cannot fill up while the agent is down.

use shunt_common::{
    conntrack::{Limits, Queue, Shortage, State, Ticket, Usage},
    flow::FlowFlags,
    time::{self, Ticks},
};

use super::{queue::QueueId, table};
use crate::kernel::{self, AGAIN, STOP};

/// A flow needs a few tickets in its life, so this many for each new flow keeps up.
const ROUTINE_STEPS: u32 = 4;
const SHORTAGE_STEPS: u32 = 48;

/// One round of work on one quota.
#[repr(C)]
pub struct Sweep {
    quota: u32,
    now: Ticks,
    /// How many tickets it may take while there is room.
    routine_steps: u32,
    ticket: Ticket,
}

impl Sweep {
    /// Returns whether there is room for a new flow.
    #[inline(always)]
    pub fn make_room(&mut self, quota: u32, now: Ticks) -> bool {
        let Some((usage, limits)) = table::usage(quota) else { return false };
        if usage.caught_up_at != now || usage.shortage(limits) != Shortage::None || is_clogged(usage, limits) {
            (self.quota, self.now, self.routine_steps) = (quota, now, ROUTINE_STEPS);
            kernel::repeat(SHORTAGE_STEPS, self, step::<true>);
        }
        usage.admits(limits)
    }

    /// Takes up to `steps` tickets that are due. Returns whether that was all of them.
    #[inline(always)]
    pub fn expire(&mut self, quota: u32, now: Ticks, steps: u32) -> bool {
        let Some((usage, _)) = table::usage(quota) else { return true };
        (self.quota, self.now, self.routine_steps) = (quota, now, steps);
        usage.caught_up_at = now.wrapping_sub(1);
        kernel::repeat(steps, self, step::<false>);
        usage.caught_up_at == now
    }
}

extern "C" fn step<const EVICTS: bool>(nth: u32, sweep: &mut &mut Sweep) -> u64 {
    let Some((usage, limits)) = table::usage(sweep.quota) else { return STOP };
    let shortage = if EVICTS { usage.shortage(limits) } else { Shortage::None };
    let queue = match queue_to_evict_from(usage, shortage) {
        Some(queue) => queue,
        None if EVICTS && is_clogged(usage, limits) => any_queue(),
        None if nth >= sweep.routine_steps => return STOP,
        // A live flow's ticket may be the only way to an expired one.
        None if shortage == Shortage::Flows => {
            if is_empty(usage, Queue::RECENT) {
                Queue::LIVE
            } else {
                Queue::RECENT
            }
        }
        None => {
            let due = due_queue(sweep, usage);
            if usize::from(due.0) >= Queue::COUNT {
                usage.caught_up_at = sweep.now;
                return STOP;
            }
            due
        }
    };
    if QueueId::new(sweep.quota, queue).pop(&mut sweep.ticket) {
        redeem(&sweep.ticket, queue, shortage, sweep.now);
    }
    AGAIN
}

#[inline(always)]
fn is_empty(usage: &Usage, queue: Queue) -> bool {
    usage.queues.get(usize::from(queue.0)).is_none_or(|ends| ends.length() == 0)
}

/// Finished flows go first, then unanswered ones, oldest first. `RECENT` has both, and is sorted out on the way.
#[inline(always)]
fn queue_to_evict_from(usage: &Usage, shortage: Shortage) -> Option<Queue> {
    let wants_finished = shortage == Shortage::Flows && usage.finished() > 0;
    let wants_any = wants_finished || shortage != Shortage::None && usage.count(State::OPENING) > 0;
    let choices = [
        (wants_finished, Queue::HALF_CLOSED),
        (wants_finished, Queue::CLOSED),
        (wants_finished, Queue::RECENT),
        (wants_any, Queue::UNANSWERED),
        (wants_any, Queue::RECENT),
    ];
    choices.into_iter().find(|&(is_wanted, queue)| is_wanted && !is_empty(usage, queue)).map(|(_, queue)| queue)
}

/// Void tickets, of flows that ended early, would soon leave no room for others.
#[inline(always)]
fn is_clogged(usage: &Usage, limits: &Limits) -> bool {
    let tickets = usage.queues.iter().fold(0, |sum: u32, ends| sum.wrapping_add(ends.length()));
    tickets > limits.flows.cast_unsigned() + (limits.flows.cast_unsigned() >> 1)
}

/// Any queue may hold them, so each has its turn.
#[inline(always)]
fn any_queue() -> Queue {
    Queue((kernel::random() % Queue::COUNT as u32) as u8)
}

/// A queue whose first ticket has waited long enough; or a number beyond the queues.
#[inline(never)]
fn due_queue(sweep: &Sweep, usage: &Usage) -> Queue {
    for queue in [Queue::RECENT, Queue::LIVE, Queue::CLOSED, Queue::UNANSWERED, Queue::HALF_CLOSED] {
        let delay = queue.delay(sweep.quota);
        if !is_empty(usage, queue)
            && time::since(QueueId::new(sweep.quota, queue).oldest(sweep.now.wrapping_sub(delay)), sweep.now) >= delay
        {
            return queue;
        }
    }
    Queue(u8::MAX)
}

/// Removes the ticket's flow, or gives it another ticket.
#[inline(never)]
fn redeem(ticket: &Ticket, from: Queue, shortage: Shortage, now: Ticks) {
    let key = &ticket.key;
    let Some(flow) = table::find(key) else { return };
    if flow.queue != u32::from(from.0) || flow.queued_at != ticket.queued_at {
        return;
    }
    let is_alone = flow.rule.is_one_way() || flow.rule.has(FlowFlags::CONTESTED);
    let reply = if is_alone { Some(flow.direction) } else { table::partner(key, flow).map(|reply| reply.direction) };
    // Half a flow would take requests and translate no replies.
    if let Some(reply) = reply.filter(|reply| !flow.rule.is_reply() && !table::has_expired(flow, reply, now)) {
        table::settle(flow, &reply);
        let is_oldest_unanswered = from == Queue::UNANSWERED && !flow.has_sent_since_queued();
        let is_evicted = match shortage {
            Shortage::None => false,
            Shortage::NewFlows => is_oldest_unanswered && flow.state() == State::OPENING,
            Shortage::Flows => {
                flow.is_finished(now)
                    || is_oldest_unanswered && matches!(flow.state(), State::OPENING | State::ANSWERED)
            }
        };
        if !is_evicted && table::enqueue(key, flow, flow.next_queue(from, now), now) {
            return;
        }
        if matches!(flow.state(), State::ESTABLISHED | State::ASSUMED) {
            // The kernel had no memory for its ticket. It gets one when it closes.
            flow.queue = Queue::LIVE.0.into();
            return;
        }
        table::count_eviction(flow);
    }
    table::remove(key);
}
