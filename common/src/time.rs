//! Coarse monotonic time, small enough to store in every flow.

/// About 17 ms. The count wraps after two years, so compare with [`since`].
pub type Ticks = u32;

const SHIFT: u32 = 24;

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

/// The time from `then` to `now`; zero if another CPU's `then` is ahead.
#[inline(always)]
pub const fn since(then: Ticks, now: Ticks) -> Ticks {
    let elapsed = now.wrapping_sub(then);
    if (elapsed as i32) < 0 { 0 } else { elapsed }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elapsed_time_survives_the_wrap() {
        assert_eq!(since(u32::MAX - 1, 3), 5);
        assert_eq!(since(4, 3), 0);
    }
}
