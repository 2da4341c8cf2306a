//! Incremental checksums: the Internet's ones' complement sum (RFC 1624) and SCTP's CRC32c.

use crate::addr::Addr;

/// A ones' complement sum whose carries are folded in at the end.
#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    pub const ZERO: Self = Self(0);

    #[inline(always)]
    #[must_use]
    pub const fn plus(self, word: u32) -> Self {
        Self(self.0 + word as u64)
    }

    /// Accounts for `old` turning into `new`.
    #[inline(always)]
    #[must_use]
    pub const fn change(self, old: u32, new: u32) -> Self {
        self.plus(!old).plus(new)
    }

    #[inline(always)]
    #[must_use]
    pub const fn plus_addr(self, addr: &Addr) -> Self {
        let [a, b, c, d] = addr.words();
        self.plus(a).plus(b).plus(c).plus(d)
    }

    /// Serves IPv4 too: the v4-mapped prefix sums to zero.
    #[inline(always)]
    #[must_use]
    pub const fn change_addr(self, old: &Addr, new: &Addr) -> Self {
        self.plus_addr(&Addr { head: !old.head, tail: !old.tail }).plus_addr(new)
    }

    #[inline(always)]
    pub const fn fold32(self) -> u32 {
        let once = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        (once + (once >> 32)) as u32
    }

    /// The value of a checksum field that covers what was summed.
    #[inline(always)]
    pub const fn field(self) -> u16 {
        let sum = self.fold32();
        let once = (sum & 0xffff) + (sum >> 16);
        !(once + (once >> 16)) as u16
    }

    /// What a checksum field becomes after the changes that were summed.
    #[inline(always)]
    pub const fn patch(self, field: u16) -> u16 {
        self.plus(!field as u32).field()
    }
}

const CRC32C_POLYNOMIAL: u32 = 0x82f6_3b78;

/// The change to a CRC32c that a change to a packet's first four bytes causes.
///
/// A CRC is linear, so the change is those bytes times x^(8 * length), found by squaring and multiplying.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CrcPatch {
    pub value: u32,
    factor: u32,
    length: u32,
    /// Read from memory, so that the compiler cannot turn a product with it back into a branch.
    one: u32,
}

impl CrcPatch {
    /// Enough steps for any IP packet.
    pub const STEPS: u32 = 17;

    #[inline(always)]
    pub const fn new(old: u32, new: u32, length: u32) -> Self {
        // x^8, in the CRC's reflected bit order.
        Self { value: old ^ new, factor: 1 << 23, length, one: 1 }
    }

    /// Takes one bit of the length. Returns whether [`Self::value`] is final.
    #[inline(always)]
    pub fn step(&mut self) -> bool {
        if self.length & 1 != 0 {
            self.value = multiply(self.value, self.factor, self.one);
        }
        self.factor = multiply(self.factor, self.factor, self.one);
        self.length >>= 1;
        self.length == 0
    }
}

/// Multiplies instead of branching on each bit, or the verifier would walk 2^32 paths.
#[inline(never)]
fn multiply(mut a: u32, mut b: u32, one: u32) -> u32 {
    let mut product = 0;
    for _ in 0..32 {
        product ^= b.wrapping_mul(a >> 31 & one);
        a <<= 1;
        b = b >> 1 ^ CRC32C_POLYNOMIAL.wrapping_mul(b & one);
    }
    product
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn crc32c(bytes: &[u8]) -> u32 {
        let bit = |crc: u32, _| if crc & 1 == 0 { crc >> 1 } else { crc >> 1 ^ CRC32C_POLYNOMIAL };
        !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), bit))
    }

    #[test]
    fn the_reference_crc_has_the_standard_check_value() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_patched_crc_equals_a_fresh_one(old: u32, new: u32, rest in vec(any::<u8>(), 8..2000)) {
            let packet = |head: u32| [&head.to_le_bytes()[..], &rest].concat();
            let mut patch = CrcPatch::new(old, new, rest.len() as u32 + 4);
            prop_assert!((0..CrcPatch::STEPS).any(|_| patch.step()));
            prop_assert_eq!(crc32c(&packet(old)) ^ patch.value, crc32c(&packet(new)));
        }

        #[test]
        fn a_patched_sum_equals_a_fresh_one(old: [u32; 4], new: [u32; 4], rest in 1..u32::MAX) {
            let (old, new) = (Addr::v6(old), Addr::v6(new));
            let fresh = |addr| Sum::ZERO.plus(rest).plus_addr(addr).field();
            prop_assert_eq!(Sum::ZERO.change_addr(&old, &new).patch(fresh(&old)), fresh(&new));
        }
    }
}
