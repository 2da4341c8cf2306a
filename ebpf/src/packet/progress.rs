//! Keeps the [`Progress`] of each TCP connection that has asked for shortcuts. It sees segments as they arrive, before
//! the kernel's conntrack does.

use shunt_common::{
    checksum::Sum,
    flow::Tuple,
    progress::{Ending, Progress},
    report::Reason,
    service::BackendFlags,
    tcp::TcpFlags,
    wire::Proto,
};

use super::{
    cache,
    frame::{Done, FrameMut},
    headers::Packet,
    nat,
    stop::{Staged, Stop},
};
use crate::{
    maps::{self, BpfMap, PERMIT_REQUESTS, PERMITS, PROGRESS},
    select::Choice,
};

#[inline(always)]
fn find(tuple: &Tuple) -> Option<&'static mut Progress> {
    PROGRESS.find(&tuple.digest()).filter(|progress| progress.tuple.is(tuple))
}

/// Stores `new` unless its direction has a record. Returns whether the direction is followed.
#[inline(always)]
pub fn begin(new: &Progress) -> bool {
    let digest = new.tuple.digest();
    let is_followed = match PROGRESS.find(&digest) {
        Some(known) => known.tuple.is(&new.tuple) && known.other.is(&new.other) && known.reset_at == 0,
        None => {
            // A permit would be that of the last connection with this tuple.
            PERMITS.delete(&new.tuple);
            PROGRESS.put_new(&digest, new)
        }
    };
    if let Some(tally) = cache::own_tally(digest) {
        tally.claim(digest);
    }
    is_followed
}

/// Records a plain segment. Returns whether the packet is some other segment of a followed connection, for [`judge`].
#[inline(always)]
pub fn follow(packet: &Packet, digest: u32) -> bool {
    let Some(tally) = cache::tally(digest) else { return false };
    if packet.tuple.proto != Proto::TCP || tally.knows_unfollowed(digest) {
        return false;
    }
    match PROGRESS.find(&{ digest }) {
        None if tally.is_of(digest) => tally.note_unfollowed(digest),
        Some(_) if !packet.segment.is_plain() => return true,
        Some(progress) if progress.tuple.is(&packet.tuple) => progress.advance(&packet.segment),
        _ => {}
    }
    false
}

#[inline(always)]
pub fn judge(frame: impl FrameMut, packet: &mut Packet, choice: &mut Choice) -> Staged {
    let Packet { tuple, segment, .. } = &*packet;
    let (Some(progress), now) = (find(tuple), maps::now()) else { return Ok(()) };
    // Until the agent has closed the old entry, netfilter would send this SYN to that backend.
    if segment.opens() && progress.is_just_reset(now) && has_lost_its_place(progress, choice) {
        return Err(Stop::drop(Reason::PORT_REUSED));
    }
    if let Some(other) = find(&progress.other).filter(|other| other.other.is(tuple)) {
        match progress.end(other, segment, now) {
            Ending::Doubtful if segment.payload == 0 => {
                return Ok(make_keepalive(frame, packet, other.already_acked())?);
            }
            Ending::Stray | Ending::Doubtful => return Err(Stop::drop(Reason::STRAY_SEGMENT)),
            Ending::Reset => {
                tell_agent(progress.client());
                return Ok(());
            }
            Ending::NothingNew => return Ok(()),
            Ending::Over => drop(PROGRESS.delete(&other.tuple.digest())),
        }
    }
    PROGRESS.delete(&tuple.digest());
    Ok(())
}

/// The receiver answers a keepalive with an ACK, as it would have answered this RST (RFC 5961). If the sender has really
/// gone, that draws an exact RST. Conntrack meanwhile sees nothing that closes the entry.
#[inline(always)]
fn make_keepalive(frame: impl FrameMut, packet: &mut Packet, seq: u32) -> Done {
    let (l4, old, new) = (packet.ip.l4, packet.segment.flags, packet.segment.flags - TcpFlags::RST);
    let summed = |flags: TcpFlags| u32::from_ne_bytes([0, flags.bits(), 0, 0]);
    frame.write(l4 + 13, &new)?;
    frame.patch_l4_checksum(l4 + 16, Sum::ZERO.change(summed(old), summed(new)).fold32(), 0)?;
    nat::set_seq(frame, packet, seq)?;
    (packet.segment.seq, packet.segment.flags) = (seq, new);
    Ok(())
}

/// Whether the client's frontend would give its backend no new connection.
#[inline(always)]
fn has_lost_its_place(client: &Progress, choice: &mut Choice) -> bool {
    choice.begin(&client.tuple);
    choice.find_frontend()
        && (!choice.read_member(&choice.frontend.member_at(client.other.source())).intersects(BackendFlags::IN_ANY_SET)
            || choice.is_ejected())
}

#[inline(always)]
pub fn tell_agent(client: &Tuple) {
    // With a full ring, a busy flow asks again later, and the entry of one that is reset expires.
    let _ = PERMIT_REQUESTS.output(client, 0);
}
