//! Chooses where shunt's filters go on a clsact hook, so that each IP packet meets exactly one, and meets it first.
//!
//! Priority 1 is the first, and what other programs ask for. It can hold only one kind of filter, so shunt leaves it
//! free, and joins whoever takes it.

use crate::node::tc::{ETH_P_ALL, Filter, IP_PROTOCOLS, is_foreign};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    pub priority: u16,
    pub protocol: u16,
    /// As the action of a `u32` filter, rather than as a `bpf` filter.
    pub is_u32: bool,
}

impl Slot {
    pub fn of(filter: &Filter) -> Self {
        Self { priority: filter.priority, protocol: filter.protocol, is_u32: filter.kind == "u32" }
    }
}

/// The best places, and whether they come before all others' filters.
pub fn choose(filters: &[Filter]) -> (Vec<Slot>, bool) {
    if let Some(slot) = ahead_of_all(filters, ETH_P_ALL) {
        return (vec![slot], true);
    }
    if let [Some(v4), Some(v6)] = IP_PROTOCOLS.map(|protocol| ahead_of_all(filters, protocol))
        && v4.priority != v6.priority
    {
        return (vec![v4, v6], true);
    }
    (own_priority(filters, ETH_P_ALL, u16::MAX).into_iter().collect(), false)
}

fn ahead_of_all(filters: &[Filter], protocol: u16) -> Option<Slot> {
    let competes = |filter: &&Filter| is_foreign(filter) && (protocol == ETH_P_ALL || filter.sees(protocol));
    let Some(first) = filters.iter().find(competes) else { return own_priority(filters, protocol, u16::MAX) };
    let can_join = first.protocol == protocol && ["bpf", "u32"].contains(&first.kind.as_str());
    own_priority(filters, protocol, first.priority).or(can_join.then(|| Slot::of(first)))
}

/// A priority below `limit` that has nothing but shunt's filters for this protocol.
fn own_priority(filters: &[Filter], protocol: u16, limit: u16) -> Option<Slot> {
    let is_usable = |priority: &u16| {
        let is_alike = |filter: &Filter| filter.kind == "bpf" && filter.protocol == protocol && !is_foreign(filter);
        *priority < limit && filters.iter().filter(|filter| filter.priority == *priority).all(is_alike)
    };
    let priority = (2..limit).chain([1]).find(is_usable)?;
    Some(Slot { priority, protocol, is_u32: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    const V4: u16 = IP_PROTOCOLS[0];
    const V6: u16 = IP_PROTOCOLS[1];
    const ARP: u16 = libc::ETH_P_ARP as u16;

    fn chosen(others: &[(u16, u16, &str)]) -> (Vec<(u16, u16, bool)>, bool) {
        let filter = |&(priority, protocol, kind): &(_, _, &str)| Filter {
            priority,
            protocol,
            kind: kind.into(),
            handle: 1,
            program: None,
        };
        let (slots, is_first) = choose(&others.iter().map(filter).collect::<Vec<_>>());
        (slots.iter().map(|slot| (slot.priority, slot.protocol, slot.is_u32)).collect(), is_first)
    }

    #[test]
    fn priority_one_is_left_free_unless_nothing_else_is_first() {
        assert_eq!(chosen(&[]), (vec![(2, ETH_P_ALL, false)], true));
        assert_eq!(chosen(&[(10, ETH_P_ALL, "flower")]), (vec![(2, ETH_P_ALL, false)], true));
        assert_eq!(chosen(&[(2, ARP, "u32")]), (vec![(3, ETH_P_ALL, false)], true));
        assert_eq!(chosen(&[(2, ETH_P_ALL, "flower")]), (vec![(1, ETH_P_ALL, false)], true));
    }

    #[test]
    fn a_filter_at_priority_one_is_joined_for_its_own_protocol() {
        assert_eq!(chosen(&[(1, ETH_P_ALL, "bpf")]), (vec![(1, ETH_P_ALL, false)], true));
        assert_eq!(chosen(&[(1, ETH_P_ALL, "u32")]), (vec![(1, ETH_P_ALL, true)], true));
        assert_eq!(chosen(&[(1, V4, "u32")]), (vec![(1, V4, true), (2, V6, false)], true));
    }

    #[test]
    fn other_kinds_cannot_be_joined() {
        assert_eq!(chosen(&[(1, ETH_P_ALL, "flower")]), (vec![(2, ETH_P_ALL, false)], false));
        assert_eq!(chosen(&[(1, V4, "u32"), (2, ETH_P_ALL, "bpf")]), (vec![(3, ETH_P_ALL, false)], false));
    }
}
