//! The layout of brin.
