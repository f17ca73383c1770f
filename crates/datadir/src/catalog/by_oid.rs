//! A large catalog's rows, by OID.

use pagefile::Oid;

/// Rows come sorted and related ones have neighbouring OIDs, so a search in a list of those beats
/// building a tree or a hash table. A row can be taken out, and put back.
pub(super) struct ByOid<T> {
    oids: Vec<Oid>,
    rows: Vec<Option<T>>,
}

/// The rows must be ordered by OID.
impl<T> From<Vec<(Oid, T)>> for ByOid<T> {
    fn from(rows: Vec<(Oid, T)>) -> Self {
        debug_assert!(rows.is_sorted_by(|a, b| a.0 < b.0));
        let oids = rows.iter().map(|(oid, _)| *oid).collect();
        Self { oids, rows: rows.into_iter().map(|(_, row)| Some(row)).collect() }
    }
}

impl<T> ByOid<T> {
    /// An empty place for each of these OIDs.
    pub fn places<U>(&self) -> ByOid<U> {
        ByOid { oids: self.oids.clone(), rows: self.oids.iter().map(|_| None).collect() }
    }

    pub fn get(&self, oid: Oid) -> Option<&T> {
        self.rows[self.oids.binary_search(&oid).ok()?].as_ref()
    }

    pub fn place(&mut self, oid: Oid) -> Option<&mut Option<T>> {
        Some(&mut self.rows[self.oids.binary_search(&oid).ok()?])
    }

    pub fn take(&mut self, oid: Oid) -> Option<T> {
        self.place(oid)?.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Oid, &T)> {
        self.oids.iter().zip(&self.rows).filter_map(|(&oid, row)| Some((oid, row.as_ref()?)))
    }
}
