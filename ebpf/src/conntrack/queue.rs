//! FIFO queues of tickets, shared by all CPUs. They live in a hash map, so their memory follows their length.
//!
//! A ticket belongs to whoever deletes it from that map.

use shunt_common::{
    conntrack::{Ends, Queue, Ticket, TicketKey, Usage},
    time::Ticks,
};

use crate::{
    kernel,
    maps::{self, TICKETS, Table, USAGE},
};

const PUSH_ATTEMPTS: u32 = 3;

/// One queue of one quota.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct QueueId(u32);

impl QueueId {
    #[inline(always)]
    pub fn new(quota: u32, queue: Queue) -> Self {
        Self(quota << 8 | u32::from(queue.0))
    }

    #[inline(always)]
    fn ends(self) -> Option<&'static mut Ends> {
        let usage: &mut Usage = USAGE.find(&(self.0 >> 8))?;
        usage.queues.get_mut(kernel::opaque((self.0 & 0xff).into()) as usize)
    }

    /// Fails if memory is short.
    #[inline(never)]
    pub fn push(self, ticket: &Ticket) -> bool {
        let (Some(ends), Some(tickets)) = (self.ends(), TICKETS.get(0)) else { return false };
        for _ in 0..PUSH_ATTEMPTS {
            let key = TicketKey { queue: self.0, position: kernel::fetch_add(&mut ends.tail, 1) };
            if !tickets.put_new(&key, ticket) {
                return false;
            }
            // Another CPU may have passed the position while it was still empty.
            let is_passed = kernel::fetch_add(&mut ends.head, 0).wrapping_sub(key.position).cast_signed() > 0;
            if !(is_passed && tickets.delete(&key)) {
                return true;
            }
        }
        false
    }

    /// When the first ticket was added. A position that was left empty counts as long ago.
    #[inline(never)]
    pub fn oldest(self, long_ago: Ticks) -> Ticks {
        let first = self.ends().map(|ends| TicketKey { queue: self.0, position: ends.head });
        first.and_then(|key| maps::find_in_either(&TICKETS, &key)).map_or(long_ago, |ticket| ticket.queued_at)
    }

    /// Takes the first ticket. It may also fail because another CPU was quicker.
    #[inline(never)]
    pub fn pop(self, into: &mut Ticket) -> bool {
        let Some(ends) = self.ends() else { return false };
        let key = TicketKey { queue: self.0, position: ends.head };
        let is_claimed = ends.tail.wrapping_sub(key.position).cast_signed() > 0
            && kernel::compare_exchange(&mut ends.head, key.position, key.position.wrapping_add(1));
        let Some(ticket) = is_claimed.then(|| maps::find_in_either(&TICKETS, &key)).flatten() else { return false };
        *into = *ticket;
        maps::delete_from_both(&TICKETS, &key)
    }
}
