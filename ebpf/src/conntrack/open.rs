//! Stores a new flow, on a source port that no other flow has and that its backend has forgotten.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_CURRENT_NETNS, bpf_sock_tuple},
    helpers::generated as helpers,
};
use shunt_common::{
    conntrack::{Entry, State, quota_of},
    flow::{FlowFlags, Tuple},
    report::Reason,
    snat::{self, CURSORS},
    tcp::DirectionFlags,
    time::{self, Ticks, seconds},
    wire::Proto,
};

use super::{expiry::Sweep, table};
use crate::{
    kernel::{self, AGAIN, STOP},
    maps::{self, BpfMap, CONFIG, SETTINGS, SNAT_CURSORS, UNTRANSLATED},
    report,
};

// From each of these attempts on, the search asks for less.
const RANDOM_FROM: u32 = 6;
const ANY_RANGE_FROM: u32 = 16;
const TIME_WAIT_FROM: u32 = 48;
const HANDSHAKE_FROM: u32 = 192;
const ATTEMPTS: u32 = 256;

/// As long as the kernel's own NAT remembers a UDP stream.
const UNTRANSLATED_LIFETIME: Ticks = seconds(120);

/// Where the search for a source port begins.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FirstPort {
    /// The one that the rule has.
    Kept,
    /// The backend's next, for TCP.
    Next,
    Random,
}

/// A flow that is not in the table yet.
#[repr(C)]
pub struct Draft {
    pub key: Tuple,
    pub original: Entry,
    /// Unused for a one-way flow.
    pub reply: Entry,
    pub first_port: FirstPort,
    reply_key: Tuple,
    has_port: bool,
    sweep: Sweep,
}

pub enum Opened {
    New,
    /// Another CPU was quicker, with another packet of the flow. The draft now has that CPU's rule.
    Already,
}

struct Search<'a> {
    draft: &'a mut Draft,
    context: *mut __sk_buff,
}

impl Draft {
    #[inline(always)]
    pub fn store(&mut self, context: *mut __sk_buff) -> Result<Opened, Reason> {
        let (now, quota) = (self.original.opened_at, quota_of(self.key.proto));
        if !self.sweep.make_room(quota, now) {
            if let Some(counters) = report::counters() {
                report::increment(&mut counters.table_full, quota);
            }
            return Err(Reason::TABLE_FULL);
        }
        if !self.original.rule.is_one_way() {
            self.has_port = false;
            kernel::repeat(ATTEMPTS, &mut Search { draft: self, context }, try_port);
            if !self.has_port {
                return Err(Reason::PORTS_EXHAUSTED);
            }
        }
        self.original.state = State::OPENING.0.into();
        if table::insert_original(&self.key, &mut self.original, now) {
            return Ok(Opened::New);
        }
        let winner = table::find(&self.key);
        // A flow that is being removed may have lost its reply entry already, and would leave this one behind.
        let is_reply_shared = winner
            .as_ref()
            .is_some_and(|winner| winner.state() != State::NONE && winner.rule.points_to(&self.reply_key));
        if !self.original.rule.is_one_way() && !is_reply_shared {
            table::delete(&self.reply_key);
        }
        self.abandon();
        let winner = winner.ok_or(Reason::KERNEL_REFUSED)?;
        self.original.rule = winner.rule;
        self.reply_key = self.original.rule.to.reversed();
        let is_whole = table::has_seal(winner, table::seal_apart(&self.key, &self.reply_key));
        if is_whole { Ok(Opened::Already) } else { Err(Reason::KERNEL_REFUSED) }
    }

    /// Takes it off its backend's count.
    #[inline(always)]
    pub fn abandon(&mut self) {
        self.original.state = State::NONE.0.into();
        table::recount(&mut self.original);
    }
}

/// Tries to store the reply's entry, which claims the translated tuple.
extern "C" fn try_port(attempt: u32, search: &mut &mut Search) -> u64 {
    let draft = &mut *search.draft;
    let is_moved = attempt != 0 || draft.first_port != FirstPort::Kept;
    if is_moved && !draw_port(draft, attempt) {
        return AGAIN;
    }
    draft.reply_key = draft.original.rule.to.reversed();
    let now = draft.original.opened_at;
    let claim = claim_on(&draft.reply_key, now);
    let is_available = match claim {
        Claim::None | Claim::Lapsed => true,
        Claim::TimeWait => attempt >= TIME_WAIT_FROM,
        Claim::Handshake => attempt >= HANDSHAKE_FROM,
        Claim::Live => false,
    };
    if !is_available || is_moved && is_used_by_others(search.context, &draft.reply_key, now) {
        return AGAIN;
    }
    if claim != Claim::None {
        take_over(&draft.reply_key, claim);
    }
    draft.original.rule.flags.set(FlowFlags::REUSES_PORT, claim == Claim::TimeWait);
    draft.reply.rule.flags = draft.original.rule.flags | FlowFlags::REPLY;
    draft.has_port = table::insert(&draft.reply_key, &mut draft.reply);
    if draft.has_port { STOP } else { AGAIN }
}

#[inline(always)]
fn take_over(reply_key: &Tuple, claim: Claim) {
    if claim != Claim::Lapsed
        && let Some(original) = table::find(reply_key).and_then(|reply| table::partner(reply_key, reply))
    {
        table::count_eviction(original);
    }
    table::remove(reply_key);
}

/// Puts another source port in the draft's rule. Returns whether SNAT may use it.
#[inline(never)]
fn draw_port(draft: &mut Draft, attempt: u32) -> bool {
    let (Some(config), Some(settings)) = (CONFIG.get(0), SETTINGS.get(0)) else { return false };
    let rule = &mut draft.original.rule;
    // An outsider who could guess a UDP flow's port could forge its answer.
    rule.to.src_port = if attempt < RANDOM_FROM && draft.first_port == FirstPort::Next && rule.to.proto != Proto::UDP {
        let hash = snat::backend_hash(&rule.to.destination(), settings);
        let Some(cursor) = SNAT_CURSORS.find(&(hash % CURSORS)) else { return false };
        cursor.next(config, settings.stride, hash, draft.original.opened_at)
    } else if attempt < ANY_RANGE_FROM {
        snat::random_preferred(config, kernel::random())
    } else {
        snat::random_any(kernel::random())
    };
    snat::is_usable(config, rule.to.src_port)
}

/// How firmly a flow holds a tuple.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    None,
    /// An entry is there, but its flow is over and its backend has forgotten it.
    Lapsed,
    /// The backend closed first, and would turn a new connection away.
    TimeWait,
    /// A TCP handshake that has stalled, as in a SYN flood.
    Handshake,
    Live,
}

#[inline(never)]
pub fn claim_on(key: &Tuple, now: Ticks) -> Claim {
    let Some(entry) = table::find(key) else { return Claim::None };
    if !entry.rule.is_reply() {
        return Claim::Live;
    }
    let Some(original) = table::partner(key, entry) else {
        // Another CPU may be about to store the original.
        let is_fresh = time::since(entry.opened_at, now) <= seconds(1);
        return if is_fresh { Claim::Live } else { Claim::Lapsed };
    };
    let flags = entry.direction.flags;
    if table::has_expired(original, &entry.direction, now) {
        Claim::Lapsed
    } else if original.state() == State::CLOSED {
        let is_held = flags.contains(DirectionFlags::ACTIVE_CLOSE) && !flags.contains(DirectionFlags::RESET);
        if is_held { Claim::TimeWait } else { Claim::Lapsed }
    } else if key.proto == Proto::TCP
        && !original.is_confirmed()
        && time::since(original.direction.seen_at, now) >= seconds(3)
    {
        Claim::Handshake
    } else {
        Claim::Live
    }
}

/// Notes a UDP flow that the kernel carries, by the tuple of the packets that arrive for it.
#[inline(always)]
pub fn note_untranslated(reply_key: &Tuple, now: Ticks) {
    match UNTRANSLATED.find(reply_key) {
        Some(seen_at) => *seen_at = now,
        None => UNTRANSLATED.put(reply_key, &now),
    }
}

#[inline(always)]
pub fn is_untranslated_reply(tuple: &Tuple, now: Ticks) -> bool {
    UNTRANSLATED.find(tuple).is_some_and(|seen_at| time::since(*seen_at, now) < UNTRANSLATED_LIFETIME)
}

/// A socket of the node, or a flow that the kernel masquerades, would get these replies.
#[inline(never)]
fn is_used_by_others(context: *mut __sk_buff, reply_key: &Tuple, now: Ticks) -> bool {
    if reply_key.proto == Proto::UDP && is_untranslated_reply(reply_key, now) {
        return true;
    }
    if reply_key.proto == Proto::SCTP || !maps::is_own_address(&reply_key.dst) {
        return false;
    }
    let mut v4 = [reply_key.src.last_word(), reply_key.dst.last_word(), reply_key.ports()];
    // A tuple begins as the kernel's for IPv6 does.
    let (tuple, size): (*mut bpf_sock_tuple, u32) = if reply_key.is_v6() {
        (core::ptr::from_ref(reply_key).cast_mut().cast(), 36)
    } else {
        (v4.as_mut_ptr().cast(), 12)
    };
    let netns = i64::from(BPF_F_CURRENT_NETNS).cast_unsigned();
    // SAFETY: the context is the program's, the tuple comes with its size and is only read, and the socket is released.
    unsafe {
        let socket = if reply_key.proto == Proto::UDP {
            helpers::bpf_sk_lookup_udp(context.cast(), tuple, size, netns, 0)
        } else {
            helpers::bpf_skc_lookup_tcp(context.cast(), tuple, size, netns, 0)
        };
        !socket.is_null() && {
            helpers::bpf_sk_release(socket.cast());
            true
        }
    }
}
