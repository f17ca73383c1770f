//! The layout of btree.
