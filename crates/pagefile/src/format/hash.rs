//! The layout of hash.
