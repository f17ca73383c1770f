//! What is searched for.

/// Values for an index's first columns, as they are stored: little-endian, in the database's
/// encoding, and without a length header.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Key(pub(super) Vec<Option<Box<[u8]>>>);

impl Key {
    /// A key of no columns yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next column's value.
    pub fn value(mut self, bytes: impl AsRef<[u8]>) -> Self {
        // Keys are short, and a replay holds millions.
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
    #[error("the key has {given} values, and the index has {columns} key columns")]
    #[non_exhaustive]
    Length {
        /// Its values.
        given: usize,
        /// The index's key columns.
        columns: usize,
    },
    /// Only a server can compare this column's values.
    #[error("cannot search by column \"{column}\": the order of {order} is not known")]
    #[non_exhaustive]
    Order {
        /// The column's name.
        column: String,
        /// Its type, collation or operator class, as in `type numeric`.
        order: String,
    },
    /// The value for this column is not of the column's size.
    #[error("the value for column \"{0}\" has the wrong size")]
    Size(String),
    /// A range has NULL as a bound for this column.
    #[error("a range cannot begin or end at NULL in column \"{0}\"")]
    Null(String),
}
