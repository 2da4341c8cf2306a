//! Sharing of values that many objects repeat.

use std::{borrow::Borrow, collections::HashSet, hash::Hash, sync::Arc};

/// Hands out one allocation for all equal values, and forgets those that nobody holds.
pub struct Pool<T: ?Sized> {
    values: HashSet<Arc<T>>,
    sweep_at: usize,
}

const FIRST_SWEEP: usize = 64;

impl<T: ?Sized> Default for Pool<T> {
    fn default() -> Self {
        Self { values: HashSet::new(), sweep_at: FIRST_SWEEP }
    }
}

impl<T: ?Sized + Eq + Hash> Pool<T> {
    pub fn share(&mut self, value: impl Borrow<T> + Into<Arc<T>>) -> Arc<T> {
        if let Some(shared) = self.values.get(value.borrow()) {
            return shared.clone();
        }
        if self.values.len() >= self.sweep_at {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.sweep_at = FIRST_SWEEP.max(2 * self.values.len());
        }
        let shared = value.into();
        self.values.insert(shared.clone());
        shared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn churn_leaves_only_what_is_held() {
        let mut pool = Pool::<str>::default();
        let held = pool.share("held");
        for number in 0..10_000 {
            pool.share(number.to_string());
        }
        assert!(pool.values.len() <= FIRST_SWEEP);
        assert!(Arc::ptr_eq(&held, &pool.share("held")));
    }
}
