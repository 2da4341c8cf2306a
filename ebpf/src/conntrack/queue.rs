//! FIFO queues of tickets, shared by all CPUs. Their pages live in a hash map, so their memory follows their length.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use shunt_common::{
    conntrack::{Ends, Queue, TICKETS_PER_PAGE, Ticket, TicketKey, TicketPage, Usage},
    flow::Tuple,
    time::Ticks,
};

use crate::{
    kernel,
    maps::{self, BpfMap, TICKETS, USAGE},
};

const PUSH_ATTEMPTS: u32 = 3;

#[btf_map(name = "empty_page")]
static EMPTY_PAGE: Array<TicketPage, 1> = Array::new();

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

    #[inline(always)]
    fn page_key(self, position: u32) -> TicketKey {
        TicketKey { queue: self.0, position: position & !(TICKETS_PER_PAGE - 1) }
    }

    #[inline(never)]
    fn place(self, position: u32) -> Option<&'static mut Ticket> {
        let index = kernel::opaque(position.into()) % u64::from(TICKETS_PER_PAGE);
        maps::find_in_either(&TICKETS, &self.page_key(position))?.get_mut(index as usize)
    }

    #[inline(always)]
    fn new_place(self, position: u32) -> Option<&'static mut Ticket> {
        // Another CPU may be quicker.
        maps::put_new_in_first(&TICKETS, &self.page_key(position), EMPTY_PAGE.get(0)?);
        self.place(position)
    }

    /// Fails if memory is short.
    #[inline(never)]
    pub fn push(self, key: &Tuple, now: Ticks) -> bool {
        let Some(ends) = self.ends() else { return false };
        for _ in 0..PUSH_ATTEMPTS {
            let position = kernel::fetch_add(&mut ends.tail, 1);
            let Some(place) = self.place(position).or_else(|| self.new_place(position)) else { return false };
            (place.key, place.queued_at) = (*key, now);
            kernel::exchange(&mut place.is_present, 1);
            // Another CPU may have passed the position while it was still empty.
            let head = kernel::fetch_add(&mut ends.head, 0);
            if head.wrapping_sub(position).cast_signed() <= 0 || kernel::exchange(&mut place.is_present, 0) == 0 {
                return true;
            }
            if self.page_key(head) != self.page_key(position) {
                maps::delete_from_both(&TICKETS, &self.page_key(position));
            }
        }
        false
    }

    /// When the first ticket was added. A position that was left empty counts as long ago.
    #[inline(never)]
    pub fn oldest(self, long_ago: Ticks) -> Ticks {
        let first = self.ends().and_then(|ends| self.place(ends.head)).filter(|ticket| ticket.is_present != 0);
        first.map_or(long_ago, |ticket| ticket.queued_at)
    }

    #[inline(never)]
    fn take(self, position: u32, into: &mut Ticket) -> bool {
        self.place(position).filter(|place| place.is_present != 0).is_some_and(|place| {
            kernel::barrier();
            *into = *place;
            kernel::compare_exchange(&mut place.is_present, 1, 0)
        })
    }

    /// Takes the first ticket. It may also fail because another CPU was quicker.
    #[inline(never)]
    pub fn pop(self, into: &mut Ticket) -> bool {
        let Some(ends) = self.ends() else { return false };
        let (position, next) = (ends.head, ends.head.wrapping_add(1));
        if ends.tail.wrapping_sub(position).cast_signed() <= 0 {
            return false;
        }
        // The ticket is taken before the head moves on, since its page may be freed at any time after that.
        let mut is_taken = self.take(position, into);
        if kernel::compare_exchange(&mut ends.head, position, next) {
            // Its writer may have finished in between, and seen the head where it was.
            is_taken = is_taken || self.take(position, into);
            if next % TICKETS_PER_PAGE == 0 {
                maps::delete_from_both(&TICKETS, &self.page_key(position));
            }
        }
        is_taken
    }
}
