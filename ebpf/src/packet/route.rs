//! Asks the kernel where a packet would go.

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, BPF_FIB_LKUP_RET_UNSUPP_LWT,
};
use shunt_common::flow::Tuple;

use super::skb::{Route, Skb};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Found,
    TooBig,
    /// The route has an `encap`, which only the stack applies.
    NeedsStack,
    Failed,
}

/// Fills `route` for a packet of this tuple, TOS and length.
#[inline(never)]
pub fn look_up(skb: Skb, tuple: &Tuple, tos: u8, length: u32, route: &mut Route) -> Lookup {
    let &Tuple { src, dst, src_port, dst_port, proto, .. } = tuple;
    *route = Route::new(proto, src_port, dst_port, length.min(0xffff) as u16);
    route.ifindex = skb.ifindex();
    if tuple.is_v6() {
        (route.family, route.src, route.dst) = (AF_INET6, src.words(), dst.words());
        route.tos = (u32::from(tos) << 20).to_be();
    } else {
        (route.family, route.src, route.dst) = (AF_INET, [src.last_word(), 0, 0, 0], [dst.last_word(), 0, 0, 0]);
        route.tos = tos.into();
    }
    match skb.look_up(route) {
        BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH => Lookup::Found,
        BPF_FIB_LKUP_RET_FRAG_NEEDED => Lookup::TooBig,
        BPF_FIB_LKUP_RET_UNSUPP_LWT => Lookup::NeedsStack,
        _ => Lookup::Failed,
    }
}
