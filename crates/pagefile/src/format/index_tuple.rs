//! The layout of index_tuple.
