//! The rows of a catalog, ordered by a key such as the OID.

use std::ops::RangeInclusive;

use heapscan::Xid;

/// Only the small keys are sorted, and the rows stay in the order in which they were read. A row
/// can be taken out, which leaves its key in place.
pub(crate) struct ByKey<K, T> {
    /// Each key with the index of its row.
    keys: Vec<(K, u32)>,
    rows: Vec<Option<T>>,
}

impl<K, T> Default for ByKey<K, T> {
    fn default() -> Self {
        Self { keys: Vec::new(), rows: Vec::new() }
    }
}

impl<K: Ord + Copy, T> ByKey<K, T> {
    /// Sorts the keys. `written` has the key and the xmin of each row.
    ///
    /// A copy of a running server can hold two versions of a row that both look visible. In that
    /// case, the version from the later transaction is kept.
    pub fn new(written: &[(K, Xid)], rows: Vec<Option<T>>) -> Self {
        Self { keys: sorted_keys(written), rows }
    }

    /// The number of keys, including those whose rows were taken out.
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// The key's position among all keys.
    pub fn position(&self, key: K) -> Option<usize> {
        self.keys.binary_search_by_key(&key, |&(key, _)| key).ok()
    }

    /// Like [`position`](Self::position), but faster if the key is at `hint` or shortly after it.
    /// That is the usual case when keys are looked up in order. Updates the hint.
    #[inline]
    pub fn position_near(&self, key: K, hint: &mut usize) -> Option<usize> {
        let near = self.keys.iter().skip(*hint).take(4).position(|&(other, _)| other == key);
        *hint = near.map(|distance| *hint + distance).or_else(|| self.position(key))?;
        Some(*hint)
    }

    pub fn get(&self, key: K) -> Option<&T> {
        self.rows[self.keys[self.position(key)?].1 as usize].as_ref()
    }

    /// The row at a position. It is `None` if it was taken out.
    #[inline]
    pub fn at(&mut self, position: usize) -> &mut Option<T> {
        &mut self.rows[self.keys[position].1 as usize]
    }

    #[inline]
    pub fn key_at(&self, position: usize) -> K {
        self.keys[position].0
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        self.keys.iter().filter_map(|&(key, row)| Some((key, self.rows[row as usize].as_ref()?)))
    }

    pub fn range(&self, wanted: RangeInclusive<K>) -> impl Iterator<Item = (K, &T)> {
        let rest = &self.keys[self.keys.partition_point(|(key, _)| key < wanted.start())..];
        let keys = rest.iter().take_while(move |(key, _)| wanted.contains(key));
        keys.filter_map(|&(key, row)| Some((key, self.rows[row as usize].as_ref()?)))
    }

    pub fn into_rows(self) -> impl Iterator<Item = (K, T)> {
        let Self { keys, mut rows } = self;
        keys.into_iter().filter_map(move |(key, row)| Some((key, rows[row as usize].take()?)))
    }
}

fn sorted_keys<K: Ord + Copy>(written: &[(K, Xid)]) -> Vec<(K, u32)> {
    let mut keys: Vec<_> = written.iter().enumerate().map(|(row, it)| (it.0, row as u32)).collect();
    // The stable sort is faster than the unstable one on long runs of ascending keys.
    keys.sort_by_key(|&(key, _)| key);
    keys.dedup_by(|other, kept| {
        let writer = |row: u32| written[row as usize].1;
        if other.0 == kept.0 && writer(other.1).wrapping_sub(writer(kept.1)) as i32 > 0 {
            kept.1 = other.1;
        }
        other.0 == kept.0
    });
    keys
}
