//! Forwards from the driver those packets whose flow has a shortcut out of a device. All others go on to TC.

use core::{ops::Deref, ptr::read_volatile};

use aya_ebpf::{
    bindings::{
        BPF_F_MARK_MANGLED_0,
        xdp_action::{XDP_DROP, XDP_PASS, XDP_TX},
        xdp_md,
    },
    btf_maps::PerCpuArray,
    helpers::generated as helpers,
    macros::{btf_map, xdp},
    programs::XdpContext,
};
use bytemuck::Pod;
use shunt_common::{
    checksum::Sum,
    flow::Side,
    shortcut::{ShortcutFlags, Tally},
    wire::{DsrHeader, ETHER_TYPE_V4, ETHER_TYPE_V6, ETHERNET_LEN, Proto, ether_type, ip_header_len},
};

use super::{
    cache, delegate,
    frame::{Done, Frame, FrameMut, Refused},
    headers::Packet,
    nat, parse, progress, shortcut,
    track::{self, Flow},
};
use crate::{
    conntrack::{filter, table},
    maps::{self, BpfMap, CONFIG},
    report,
};

#[btf_map(name = "xdp_flow")]
static FLOW: PerCpuArray<Flow, 1> = PerCpuArray::new();

/// It takes frames in several buffers only so that it can be attached where the MTU is large: they go on to TC.
#[xdp(frags)]
fn shunt_xdp(ctx: XdpContext) -> u32 {
    let frame = Xdp(ctx.ctx);
    let action = match frame.ether_type() {
        ETHER_TYPE_V4 => forward::<false>(frame),
        ETHER_TYPE_V6 => forward::<true>(frame),
        _ => None,
    };
    action.unwrap_or(XDP_PASS)
}

#[inline(always)]
fn forward<const V6: bool>(frame: Xdp) -> Option<u32> {
    let packet = &mut Packet::blank();
    if !parse::plain::<V6>(frame, Side::INGRESS, ETHERNET_LEN, packet) || may_be_unfinished::<V6>(frame, packet) {
        return None;
    }
    let (config, at) = (CONFIG.get(0)?, (frame, frame.ifindex()));
    let (shortcut, rewritten) = if filter::may_have(&packet.tuple) {
        // With a copy for a key, the rest of the packet can stay in registers.
        let (entry, flow, now) = (table::find(&{ packet.tuple })?, FLOW.find(&0)?, maps::now_by(config));
        flow.copy_from(&packet.tuple, entry).then_some(())?;
        let shortcut = shortcut::find_own(at, packet, &flow.rule, now)?;
        let is_ours = shortcut.has(ShortcutFlags::XDP)
            && !delegate::must_ask_again(packet, flow, now)
            && track::follow_quietly(at.1, packet, config, now, entry);
        is_ours.then_some(())?;
        (shortcut, shortcut::rewrite_own::<V6>(frame, ETHERNET_LEN, packet, config, (&flow.rule, shortcut)))
    } else {
        let digest = packet.tuple.digest();
        cache::own_tally(digest).filter(|tally| tally.packets == Tally::LEARNT)?;
        let shortcut = cache::copy(digest)?;
        let is_ours = shortcut::is_learnt_for(at, packet, maps::now_by(config), shortcut)
            && shortcut.has(ShortcutFlags::XDP)
            && !shortcut.has(ShortcutFlags::FOR_OTHER_MAC)
            && shortcut.arrival_mark == 0;
        is_ours.then_some(())?;
        progress::follow(packet, digest);
        (shortcut, shortcut::translate::<V6>(frame, ETHERNET_LEN, packet, shortcut))
    };
    report::counters()?.xdp_packets += 1;
    let exit = shortcut.exit_ifindex;
    Some(match rewritten {
        Err(Refused) => XDP_DROP,
        Ok(()) if exit == at.1 => XDP_TX,
        // SAFETY: it takes plain numbers.
        Ok(()) => (unsafe { helpers::bpf_redirect(exit, 0) }) as u32,
    })
}

/// A veth's sender may leave the checksum for a NIC to finish, and XDP would lose that request. The field then holds
/// just the sum of the pseudo-header.
#[inline(always)]
fn may_be_unfinished<const V6: bool>(frame: Xdp, Packet { tuple, ip, .. }: &Packet) -> bool {
    let l4 = ETHERNET_LEN + ip_header_len(V6);
    let addresses = if V6 {
        Sum::ZERO.plus_addr(&tuple.src).plus_addr(&tuple.dst)
    } else {
        Sum::ZERO.plus(tuple.src.last_word()).plus(tuple.dst.last_word())
    };
    let pseudo = addresses.plus((ip.end.wrapping_sub(l4) + u32::from(tuple.proto.0)).to_be());
    let field = |proto| frame.read::<u16>(l4 + nat::checksum_offset(proto));
    (if tuple.proto == Proto::TCP { field(Proto::TCP) } else { field(Proto::UDP) })
        .is_none_or(|sum| sum == !pseudo.field())
}

/// The first buffer of a frame.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Xdp(*mut xdp_md);

impl Xdp {
    #[inline(always)]
    fn ifindex(self) -> u32 {
        // SAFETY: the context is valid while the program runs.
        unsafe { read_volatile(&raw const (*self.0).ingress_ifindex) }
    }

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        // SAFETY: as in `ifindex`. Volatile keeps each one load, which the verifier makes a pointer of.
        unsafe {
            (read_volatile(&raw const (*self.0).data) as usize, read_volatile(&raw const (*self.0).data_end) as usize)
        }
    }

    /// The verifier allows the access only because of the comparison.
    #[inline(always)]
    fn at<T>(self, offset: u32) -> Option<*mut T> {
        let (start, end) = self.bounds();
        let place = start + offset as usize;
        (place + size_of::<T>() <= end).then_some(place as *mut T)
    }
}

impl Frame for Xdp {
    #[inline(always)]
    fn len(self) -> u32 {
        let (start, end) = self.bounds();
        crate::kernel::opaque(end.wrapping_sub(start) as u64) as u32
    }

    #[inline(always)]
    fn ether_type(self) -> u16 {
        self.read(12).unwrap_or(0)
    }

    #[inline(always)]
    fn gso_size(self) -> u32 {
        0
    }

    #[inline(always)]
    fn peek<const COUNT: usize>(self, offset: u32) -> Option<impl Deref<Target = [u32; COUNT]>> {
        // SAFETY: it is inside the frame, and BPF loads need no alignment.
        self.at::<[u32; COUNT]>(offset).map(|place| unsafe { &*place })
    }

    #[inline(always)]
    fn read<T: Pod>(self, offset: u32) -> Option<T> {
        // SAFETY: as in `peek`.
        self.at(offset).map(|place| unsafe { *place })
    }

    #[inline(always)]
    fn read_into<const LEN: usize, T: Pod>(self, offset: u32, into: &mut T) -> Done {
        let bytes = self.at::<[u8; LEN]>(offset).ok_or(Refused)?;
        // SAFETY: as in `peek`.
        *bytemuck::bytes_of_mut(into).first_chunk_mut().ok_or(Refused)? = unsafe { *bytes };
        Ok(())
    }
}

/// Here every checksum is finished, and the NIC has made no sum of the frame.
impl FrameMut for Xdp {
    #[inline(always)]
    fn write<T: Pod>(self, offset: u32, value: &T) -> Done {
        // SAFETY: as in `peek`.
        self.at(offset).map(|place| unsafe { *place = *value }).ok_or(Refused)
    }

    #[inline(always)]
    fn write_summed<T: Pod>(self, offset: u32, value: &T) -> Done {
        self.write(offset, value)
    }

    /// The caller writes the link header's addresses.
    #[inline(always)]
    fn make_room_for_dsr(self, v6: bool) -> Done {
        // SAFETY: the context is the program's.
        if unsafe { helpers::bpf_xdp_adjust_head(self.0, -(DsrHeader::overhead(v6) as i32)) } as i32 != 0 {
            return Err(Refused);
        }
        self.write(12, &ether_type(v6))
    }

    #[inline(always)]
    fn patch_ip_checksum(self, l3: u32, change: u32) -> Done {
        self.patch_l4_checksum(l3 + 10, change, 0)
    }

    #[inline(always)]
    fn patch_l4_checksum(self, offset: u32, change: u32, flags: u32) -> Done {
        let field = self.at::<u16>(offset).ok_or(Refused)?;
        // SAFETY: as in `peek`.
        unsafe {
            let sum = Sum::ZERO.plus(change).patch(*field);
            *field = if sum == 0 && flags & BPF_F_MARK_MANGLED_0 != 0 { !0 } else { sum };
        }
        Ok(())
    }
}
