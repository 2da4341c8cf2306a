//! Tables of slot numbers, for Maglev and for weights. Each depends only on the backends and their weights.

use std::{cmp::Reverse, collections::BinaryHeap};

use shunt_common::{hash, service::Algorithm};

use super::desired::Member;

/// Primes that leave each backend some fifty places or more, up to 5,000 backends. Nodes must agree on these.
const SMALL: usize = 16_381;
const LARGE: usize = 262_139;
const MOST_IN_SMALL: usize = 256;

/// The length of the table; zero where slots can be chosen directly.
pub(super) fn length(members: &[Member], algorithm: Algorithm) -> usize {
    let most = if members.len() <= MOST_IN_SMALL { SMALL } else { LARGE };
    match algorithm {
        _ if members.len() < 2 => 0,
        Algorithm::MAGLEV => most,
        _ if members.windows(2).any(|pair| pair[0].weight != pair[1].weight) => most.min(cycle(members)),
        _ => 0,
    }
}

/// `members` must be sorted, and need a table.
pub(super) fn build(members: &[Member], algorithm: Algorithm) -> Vec<u16> {
    let (members, len) = (&members[..members.len().min(u16::MAX.into())], length(members, algorithm));
    if algorithm == Algorithm::MAGLEV { maglev(members, len) } else { interleaved(members, len) }
}

fn weight(member: &Member) -> u64 {
    member.weight.max(1).into()
}

/// Each backend's number of places in a table of `len`, by largest remainder.
fn shares(members: &[Member], len: usize) -> Vec<usize> {
    let total: u64 = members.iter().map(weight).sum();
    let exact = |member| weight(member) * len as u64;
    let mut shares: Vec<usize> = members.iter().map(|member| (exact(member) / total) as usize).collect();
    let mut by_remainder: Vec<usize> = (0..members.len()).collect();
    by_remainder.sort_by_key(|&slot| Reverse(exact(&members[slot]) % total));
    let spare = len - shares.iter().sum::<usize>();
    by_remainder.into_iter().take(spare).for_each(|slot| shares[slot] += 1);
    shares
}

/// Eisenbud et al., NSDI 2016: backends take turns to claim the next free place in their own permutation.
/// Here a backend's turns come at a pace that fills its share just as the table fills.
fn maglev(members: &[Member], len: usize) -> Vec<u16> {
    struct Claimant {
        place: usize,
        step: usize,
        share: usize,
        credit: usize,
    }
    let shares = shares(members, len);
    let rounds = shares.iter().copied().max().unwrap_or(0);
    let claimant = |(member, share): (&Member, usize)| {
        let hash = |seed| hash::endpoint(&member.backend.addr, member.backend.port, seed) as usize;
        Claimant { place: hash(2) % len, step: hash(3) % (len - 1) + 1, share, credit: 0 }
    };
    let mut claimants: Vec<Claimant> = members.iter().zip(shares).map(claimant).collect();
    let (mut table, mut taken) = (vec![0; len], vec![0_u64; len.div_ceil(64)]);
    for _ in 0..rounds {
        for (slot, claimant) in (0..).zip(&mut claimants) {
            claimant.credit += claimant.share;
            if claimant.credit < rounds {
                continue;
            }
            claimant.credit -= rounds;
            while taken[claimant.place / 64] & 1 << (claimant.place % 64) != 0 {
                claimant.place += claimant.step;
                claimant.place -= if claimant.place >= len { len } else { 0 };
            }
            taken[claimant.place / 64] |= 1 << (claimant.place % 64);
            table[claimant.place] = slot;
        }
    }
    table
}

/// The length of the shortest cycle with the right shares.
fn cycle(members: &[Member]) -> usize {
    fn gcd(a: u64, b: u64) -> u64 {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    (members.iter().map(weight).sum::<u64>() / members.iter().map(weight).fold(0, gcd)) as usize
}

/// Each backend is spread evenly through the table, as round robin wants.
fn interleaved(members: &[Member], len: usize) -> Vec<u16> {
    let shares = shares(members, len);
    let due = |slot: usize, nth: usize| Reverse((((2 * nth as u64 + 1) << 32) / shares[slot] as u64, slot, nth));
    let mut queue: BinaryHeap<_> =
        (0..members.len()).filter(|&slot| shares[slot] > 0).map(|slot| due(slot, 0)).collect();
    let next = || {
        let Reverse((_, slot, nth)) = queue.pop()?;
        queue.extend((nth + 1 < shares[slot]).then(|| due(slot, nth + 1)));
        Some(slot as u16)
    };
    std::iter::from_fn(next).collect()
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use proptest::{collection::vec, prelude::*};
    use shunt_common::{Addr, Port, service::Backend};

    use super::{super::tests::seeded, *};

    fn members(first: u32, weights: &[u16]) -> Vec<Member> {
        let backend = |nth: u32| Backend {
            addr: Addr::v4(first.wrapping_add(nth).to_be()),
            port: Port::new(80),
            ..Backend::zeroed()
        };
        (0..).zip(weights).map(|(nth, &weight)| Member { backend: backend(nth), weight }).collect()
    }

    /// The largest gap between a backend's share of the table and of the weights, as a part of the latter.
    fn worst_error(members: &[Member], table: &[u16]) -> f64 {
        let total: u64 = members.iter().map(weight).sum();
        let mut counts = vec![0.0; members.len()];
        table.iter().for_each(|&slot| counts[usize::from(slot)] += 1.0);
        let error = |(member, count): (&Member, f64)| {
            (count / table.len() as f64 * total as f64 / weight(member) as f64 - 1.0).abs()
        };
        members.iter().zip(counts).map(error).fold(0.0, f64::max)
    }

    /// The part of the other backends' flows that moves when one of 100 goes.
    fn movement(first: u32, gone: usize) -> f64 {
        let before = members(first, &[1; 100]);
        let mut after = before.clone();
        let gone = after.remove(gone).backend;
        let backends = |members: &[Member]| {
            maglev(members, SMALL).into_iter().map(|slot| members[usize::from(slot)].backend).collect()
        };
        let (before, after): (Vec<_>, Vec<_>) = (backends(&before), backends(&after));
        let others = before.iter().zip(&after).filter(|(before, _)| **before != gone);
        others.clone().filter(|(before, after)| before != after).count() as f64 / others.count() as f64
    }

    proptest! {
        #![proptest_config(seeded(48))]

        #[test]
        fn shares_are_within_two_percent_of_the_weights(first: u32, weights in vec(1..=10_u16, 2..40)) {
            let members = members(first, &weights);
            prop_assert!(worst_error(&members, &maglev(&members, SMALL)) < 0.02);
            prop_assert!(worst_error(&members, &interleaved(&members, cycle(&members))) < 1e-9);
        }

        #[test]
        fn few_other_flows_move_when_a_backend_goes(first: u32, gone in 0..100_usize) {
            prop_assert!(movement(first, gone) < 0.025);
        }
    }

    /// Run with `--nocapture` for the figures in docs/dsr.md.
    #[test]
    fn the_mean_movement_is_below_two_percent() {
        let moved: Vec<f64> = (0..100).map(|gone| movement(0x0a00_0001, gone)).collect();
        let (mean, worst) = (moved.iter().sum::<f64>() / 100.0, moved.iter().copied().fold(0.0, f64::max));
        println!("mean {:.2}%, worst {:.2}%", mean * 100.0, worst * 100.0);
        assert!(mean < 0.02);
    }

    /// Nodes of different releases must build the same tables.
    #[test]
    fn known_answers() {
        let digest = |members: Vec<Member>| {
            let table = build(&members, Algorithm::MAGLEV);
            (table.len(), table.iter().fold(0_u32, |sum, &slot| sum.wrapping_mul(31).wrapping_add(slot.into())))
        };
        let tables = [&[1, 1, 1][..], &[5, 1, 2], &[1; 257]].map(|weights| digest(members(0x0a00_0001, weights)));
        assert_eq!(tables, [(16_381, 3_280_300_036), (16_381, 1_938_271_866), (262_139, 2_482_928_810)]);
    }

    #[test]
    fn five_thousand_backends_get_even_shares() {
        let members = members(1, &[1; 5000]);
        assert!(worst_error(&members, &build(&members, Algorithm::MAGLEV)) < 0.02);
    }

    #[test]
    fn round_robin_spreads_a_heavy_backend() {
        assert_eq!(build(&members(1, &[40, 10, 10]), Algorithm::ROUND_ROBIN), [0, 0, 1, 2, 0, 0]);
    }
}
