//! The keys that a B-tree is searched for.

/// The values to search for in an index's first columns. Each is in its stored form: little-endian,
/// in the database's encoding, and without a length header.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Key(pub(super) Vec<Option<Box<[u8]>>>);

impl Key {
    /// Creates a key with no values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next column's value.
    pub fn value(mut self, bytes: impl AsRef<[u8]>) -> Self {
        // Avoid spare capacity: keys are short, and a caller may hold millions of them.
        self.0.reserve_exact(1);
        self.0.push(Some(bytes.as_ref().into()));
        self
    }

    /// Adds a NULL as the next column's value.
    pub fn null(mut self) -> Self {
        self.0.reserve_exact(1);
        self.0.push(None);
        self
    }

    pub(super) fn prefix(&self, columns: usize) -> Self {
        Self(self.0[..columns].to_vec())
    }
}

/// Why an index cannot be searched for a [`Key`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The key has no values, or more than the index has key columns.
    #[error("the key has {given} values, but the index has {columns} key columns")]
    #[non_exhaustive]
    Length {
        /// The number of values in the key.
        given: usize,
        /// The number of key columns in the index.
        columns: usize,
    },
    /// The sort order of this column is not known, so only a server can compare its values.
    #[error("cannot search by column \"{column}\": the order of {order} is not known")]
    #[non_exhaustive]
    Order {
        /// The column's name.
        column: String,
        /// The type, collation or operator class whose order is not known, such as `type numeric`.
        order: String,
    },
    /// The value for this column does not have the size of the column's type.
    #[error("the value for column \"{0}\" has the wrong size")]
    Size(String),
    /// A range has NULL as a bound for this column.
    #[error("a range cannot begin or end at NULL in column \"{0}\"")]
    Null(String),
}
