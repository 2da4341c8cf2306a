//! Coarse monotonic time, small enough to store in every flow.

/// About 17 ms. The count wraps after 833 days, so compare with [`since`] or [`is_pending`].
pub type Ticks = u32;

const SHIFT: u32 = 24;
/// How far ahead of its reader a time that another CPU has stored may be.
const MAX_SKEW: Ticks = seconds(600);

#[inline(always)]
pub const fn from_nanos(nanos: u64) -> Ticks {
    (nanos >> SHIFT) as Ticks
}

#[inline(always)]
pub const fn to_nanos(ticks: Ticks) -> u64 {
    (ticks as u64) << SHIFT
}

#[inline(always)]
pub const fn seconds(count: u32) -> Ticks {
    from_nanos(count as u64 * 1_000_000_000)
}

/// The time from `then`, which is in the past, to `now`.
#[inline(always)]
pub const fn since(then: Ticks, now: Ticks) -> Ticks {
    let elapsed = now.wrapping_sub(then);
    if elapsed > Ticks::MAX - MAX_SKEW { 0 } else { elapsed }
}

/// Whether a deadline, which was set at most `longest` ahead, is still to come. Zero stands for none.
#[inline(always)]
pub const fn is_pending(deadline: Ticks, now: Ticks, longest: Ticks) -> bool {
    deadline != 0 && deadline.wrapping_sub(now).wrapping_sub(1) < longest
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Ticks = seconds(24 * 3600);

    #[test]
    fn elapsed_time_survives_the_wrap() {
        assert_eq!(since(u32::MAX - 1, 3), 5);
        assert_eq!(since(4, 3), 0);
    }

    #[test]
    fn a_time_of_more_than_half_a_lap_ago_is_still_in_the_past() {
        assert_eq!(since(0, 418 * DAY), 418 * DAY);
        assert_eq!(since(500 * DAY, 400 * DAY), u32::MAX - 100 * DAY + 1);
    }

    #[test]
    fn a_deadline_passes_for_good() {
        assert!(is_pending(1100, 1000, 100) && is_pending(5, u32::MAX, 100));
        for now in [1100, 1101, 418 * DAY, 800 * DAY] {
            assert!(!is_pending(1100, now, 100), "{now}");
        }
        assert!(!is_pending(0, u32::MAX, 100));
    }
}
