use core::{fmt::Write, mem::offset_of};

use super::*;
use crate::{
    addr::AddrPort,
    conntrack::{Ends, Limits, Queue, State, Ticket},
    flow::{Action, FlowFlags, Path, Rule, Side},
    health::{Handshake, Watch, WatchFlags},
    layout1::{Flow, TimedFlow},
    node::{ConfigFlags, DeviceFlags, PortRange},
    report::{Event, Reason},
    routing::{RoutingFlags, Selector},
    service::{Algorithm, BackendFlags, FrontendFlags, FrontendKind, Pool},
    shortcut::Shortcut,
    tcp::{Direction, DirectionFlags},
};

/// If this fails, a release's state would be misread. Only additions may be accepted without a new [`VERSION`].
#[test]
fn the_pinned_bytes_are_as_released() {
    let mut text = format!("layout {VERSION}\n\n");
    for MapSpec { name, key_size, value_size, size, migration, .. } in MAPS {
        assert!(name.len() < 16, "{name}");
        let kind = format!("{size:?}");
        let kind = kind.split('(').next().unwrap();
        writeln!(text, "{name}: {key_size} => {value_size}, {kind}, {migration:?}").unwrap();
    }
    macro_rules! structs {
        ($($name:ident { $($field:ident)* })*) => {$(
            write!(text, "\n{} ({}):", stringify!($name), size_of::<$name>()).unwrap();
            $(write!(text, " {}@{}", stringify!($field), offset_of!($name, $field)).unwrap();)*
        )*};
    }
    structs! {
        AddrPort { addr port }
        Tuple { src dst src_port dst_port proto side }
        Rule { to ifindex action path flags }
        Direction { seen_at flags next_seq acked advanced_at }
        Entry { rule direction macs service state opened_at epoch queue queued_at shortcut watch }
        Watch { counted_in flags moves }
        Connection { translation backend watch client opened_at }
        Health {
            new_flows refusals timeouts ejections active serial failures last_failure failed_at last_client
            has_other_clients recovered_at slow_until verdict judged_at trial_at trial_wait silent silent_since
            silent_client
        }
        Announced { ifindex mac }
        Shortcut { generation made_at ifindex exit_ifindex address_change port_change macs mtu dscp exit }
        TicketKey { queue position }
        Ticket { key queued_at is_present }
        Ends { head tail }
        Usage { flows queues caught_up_at evicted }
        Limits { flows new_flows }
        Settings { limits secret stride generation oldest_generation }
        Cursor { position lap_began_at }
        DatagramKey { src dst id proto }
        Datagram { ports proto snat_id seen_at balance }
        Flow { rule direction macs epoch }
        TimedFlow { flow }
        FrontendKey { addr port proto }
        Pool { set count table_len }
        Frontend { tag flags kind algorithm id affinity round_robin inside outside }
        SlotKey { set index }
        Backend { tag port flags addr node }
        MemberKey { id address }
        Page { tag slots }
        PortInfo { new_flows name }
        AffinityKey { id client }
        Affinity { addr port used_at }
        Translation { frontend backend }
        Translations { made ring }
        OverflowKey { cookie is_backend address }
        PortRange { first last }
        AddrPair { v4 v6 }
        Config { flags epoch node_ports reserved_ports dsr_port redirect_tag clock_offset host_netns node udp_ports }
        Device { flags mtu routed_as source }
        Inherited { backend backend_port is_opening expires_at }
        Routing { flags mark_mask marked_mtu }
        Selector { src src_mask ports ports_mask mark mark_mask proto protects }
        Counters { new_flows xdp_packets drops table_full }
        Event { tuple backend id socket netns ifindex path reason is_sequel handshake }
    }
    let range = RangeKey::new(0x1122_3344_5566_7788, &Addr::v4(u32::from_ne_bytes([10, 1, 0, 0])), 16);
    write!(text, "\nRangeKey: {:08x?}\n", bytemuck::cast::<_, [u32; 8]>(range)).unwrap();
    macro_rules! flag_sets {
        ($($name:ident)*) => {$(
            write!(text, "\n{}:", stringify!($name)).unwrap();
            $name::all().iter_names().for_each(|(name, flag)| write!(text, " {name}={:#x}", flag.bits()).unwrap());
        )*};
    }
    flag_sets!(FlowFlags DirectionFlags FrontendFlags BackendFlags ConfigFlags AddressFlags DeviceFlags RoutingFlags);
    flag_sets!(WatchFlags);
    macro_rules! code_sets {
        ($($name:ident)*) => {$(
            write!(text, "\n{}:", stringify!($name)).unwrap();
            $name::ALL.iter().for_each(|code| write!(text, " {code:?}={}", code.0).unwrap());
        )*};
    }
    code_sets!(Side Action Path State Queue FrontendKind Algorithm Reason Handshake);
    insta::assert_snapshot!(text);
}
