//! The programs that are attached during an upgrade from layout 1.
//!
//! One word in the `control` map moves every hook from the old programs to the new at once. From then on, a flow that
//! is still in the old tables is moved before its packet goes on.

use aya_ebpf::{
    btf_maps::{PerCpuArray, ProgramArray},
    macros::{btf_map, classifier},
    programs::TcContext,
};
use shunt_common::{
    flow::{Side, Tuple},
    layout1::PROGRAMS_PER_LAYOUT,
    node::control,
    wire::ETHERNET_LEN,
};

use super::{decapsulate, frame::Frame, headers::Packet, parse, skb::Skb, verdict::Verdict};
use crate::{
    conntrack::import::Import,
    maps::{BpfMap, CONFIG, CONTROL},
};

#[btf_map(name = "programs")]
static PROGRAMS: ProgramArray<{ 2 * PROGRAMS_PER_LAYOUT as usize }> = ProgramArray::new();

#[repr(C)]
struct Values {
    packet: Packet,
    import: Import,
}

#[btf_map(name = "import_values")]
static VALUES: PerCpuArray<Values, 1> = PerCpuArray::new();

#[inline(always)]
fn has_migrated() -> bool {
    CONTROL.get(control::MIGRATED).is_some_and(|word| *word != 0)
}

#[inline(always)]
pub fn switch<const INGRESS: bool>(skb: Skb, link_len: u32) -> Verdict {
    let mut slot = u32::from(!INGRESS) + if link_len == 0 { 2 } else { 0 };
    if has_migrated() {
        import_flow::<INGRESS>(skb, link_len);
        slot += PROGRAMS_PER_LAYOUT;
    }
    // SAFETY: nothing here needs to be dropped.
    unsafe { PROGRAMS.tail_call(&skb.context(), slot) };
    Verdict::NEXT
}

/// A later fragment needs nothing: its first has moved the flow.
#[inline(never)]
fn import_flow<const INGRESS: bool>(skb: Skb, link_len: u32) {
    let (Some(Values { packet, import }), Some(config)) = (VALUES.find(&0), CONFIG.get(0)) else { return };
    let side = if INGRESS { Side::INGRESS } else { Side::EGRESS };
    if parse::packet(skb, side, link_len, packet).is_err()
        || INGRESS && packet.tuple.dst_port == config.dsr_port && decapsulate::inspect(skb, packet).is_err()
    {
        return;
    }
    import.key = packet.tuple;
    import.run(true);
    // The new programs must also see any flow that would take the packet's replies. That is its own first stage, which
    // the old programs may have opened a moment ago, or a flow whose port it has hit.
    for side in [Side::EGRESS, Side::INGRESS] {
        import.key = packet.tuple.reversed();
        import.key.side = side;
        import.run(true);
    }
}

/// Run by the agent on each key of the old tables: before the switch to reserve its flow's tuples, and after it to move
/// the flow.
#[classifier]
fn shunt_import(ctx: TcContext) -> i32 {
    if let Some(Values { import, .. }) = VALUES.find(&0)
        && Skb::new(ctx).read_into::<{ size_of::<Tuple>() }, _>(ETHERNET_LEN, &mut import.key).is_ok()
    {
        return (!import.run(has_migrated())).into();
    }
    1
}
