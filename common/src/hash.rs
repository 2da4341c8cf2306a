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

/// A cheap 16-bit hash of two ends, in order.
#[inline(always)]
pub const fn pair(a: &Addr, a_port: Port, b: &Addr, b_port: Port) -> u16 {
    let first = absorb(a.head ^ b.head >> 1, a.tail ^ (a_port.0 as u64) << 16 ^ b_port.0 as u64);
    ((first ^ b.tail).wrapping_mul(GOLDEN) >> 48) as u16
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
    fn every_part_of_a_pair_spreads_its_hash() {
        let (addr, port) = (|n: u16| Addr::v4((0x0a00_0000 + u32::from(n)).to_be()), Port::new);
        for part in 0..4 {
            let mut used = [false; 1 << 16];
            for n in 0..4000 {
                let [a, b, c, d] = core::array::from_fn(|each| if each == part { n } else { 7 });
                used[usize::from(pair(&addr(a), port(b), &addr(c), port(d)))] = true;
            }
            assert!(used.iter().filter(|used| **used).count() > 3000, "part {part}");
        }
    }
}
