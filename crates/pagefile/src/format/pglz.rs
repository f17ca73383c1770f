//! The layout of pglz.
