//! A cache of SLRU pages with a fixed capacity.

use std::collections::HashMap;

use fastrand::Rng;

/// When the cache is full, it evicts a random entry. If a scan cycles through slightly more pages
/// than fit, most lookups are then still hits. Evicting the oldest entry would make them all
/// misses.
#[derive(Debug)]
pub(super) struct Cache<T> {
    entries: HashMap<u64, T>,
    /// The keys of `entries`, in a form that allows a random choice.
    keys: Vec<u64>,
    capacity: usize,
    random: Rng,
}

impl<T: Clone> Cache<T> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: HashMap::new(), keys: Vec::new(), capacity, random: Rng::with_seed(0) }
    }

    pub fn get(&self, key: u64) -> Option<T> {
        self.entries.get(&key).cloned()
    }

    /// Inserts a value and returns it. If another thread has inserted this key first, its value is
    /// kept and returned instead, so that all threads see the same page.
    pub fn insert(&mut self, key: u64, value: T) -> T {
        if let Some(kept) = self.get(key) {
            return kept;
        }
        if self.keys.len() == self.capacity {
            let evicted = self.keys.swap_remove(self.random.usize(..self.capacity));
            self.entries.remove(&evicted);
        }
        self.keys.push(key);
        self.entries.insert(key, value.clone());
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn misses(cache: &mut Cache<u64>, keys: impl Iterator<Item = u64>) -> usize {
        keys.filter(|&key| cache.get(key).is_none() && cache.insert(key, key) == key).count()
    }

    #[test]
    fn any_two_pages_stay_in_a_full_cache() {
        let mut cache = Cache::new(1024);
        assert_eq!(misses(&mut cache, 0..1024), 1024);
        let in_turn = |pair: u64| (0..100).map(move |turn| 2 * pair + turn % 2);
        let missed = misses(&mut cache, (1000..3000).flat_map(in_turn));
        // One page of a pair evicts the other in about one of 1,024 cases.
        assert!((4000..4020).contains(&missed), "{missed}");
        assert_eq!((cache.entries.len(), cache.keys.len()), (1024, 1024));
    }

    #[test]
    fn a_cycle_that_almost_fits_mostly_hits() {
        let missed = misses(&mut Cache::new(1024), (0..1100).cycle().take(110_000));
        assert!(missed < 22_000, "{missed}");
    }
}
