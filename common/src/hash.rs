//! Hashes that must be the same on every node and in every release, since nodes rely on each other's choices.

use crate::addr::{Addr, Port};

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

    /// The answers are those of release 0.1.0.
    #[test]
    fn known_answers() {
        let (v4, v6) = (Addr::v4(u32::from_ne_bytes([10, 244, 1, 7])), Addr::v6([0xfd, 0, 0, 7 << 24]));
        let answers = [v4, v6].map(|addr| [0, 1, 2, 3].map(|seed| endpoint(&addr, Port::new(8080), seed)));
        assert_eq!(
            answers,
            [
                [0x75f1_f604, 0x8e40_083a, 0x44ca_1ded, 0x3377_dd19],
                [0x19f9_07ae, 0xb3a2_c367, 0xf04a_8715, 0xf23c_83c1]
            ]
        );
    }
}
