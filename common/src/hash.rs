//! Hashes that must be the same on every node and in every release, since nodes rely on each other's choices.

use crate::{Addr, Port};

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline(always)]
const fn absorb(state: u64, word: u64) -> u64 {
    let product = (state ^ word).wrapping_mul(GOLDEN);
    product ^ product >> 32
}

/// A well-spread hash of an address and port, different for each `seed`.
#[inline(always)]
pub const fn endpoint(addr: &Addr, port: Port, seed: u64) -> u32 {
    let state = absorb(absorb(absorb(seed, addr.head), addr.tail), port.0 as u64);
    (state.wrapping_mul(GOLDEN) >> 32) as u32
}

/// A cheap 16-bit hash that is the same for both directions of a flow.
#[inline(always)]
pub const fn symmetric(a: &Addr, b: &Addr, a_port: Port, b_port: Port) -> u16 {
    let addresses = a.tail.wrapping_add(b.tail).rotate_left(32).wrapping_add(a.head ^ b.head);
    let ports = (a_port.0 as u64 + b_port.0 as u64) << 32;
    (addresses.wrapping_add(ports).wrapping_mul(GOLDEN) >> 48) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_clients_spread_evenly() {
        let by_port = (0..16_000).map(|n| endpoint(&Addr::v4(0x0a00_000a), Port::new(32_768 + n), 0));
        let by_address = (0..16_000).map(|n| endpoint(&Addr::v4((0x0a00_0000_u32 + n).to_be()), Port(0), 0));
        let mut buckets = [0; 8];
        by_port.chain(by_address).for_each(|hash| buckets[hash as usize % 8] += 1);
        assert!(buckets.iter().all(|count| (3_800..4_200).contains(count)), "{buckets:?}");
    }

    #[test]
    fn both_directions_hash_alike() {
        let (a, b) = (Addr::v4(1), Addr::v4(2));
        assert_eq!(symmetric(&a, &b, Port(3), Port(4)), symmetric(&b, &a, Port(4), Port(3)));
        assert_ne!(symmetric(&a, &b, Port(3), Port(4)), symmetric(&a, &b, Port(3), Port(5)));
    }
}
