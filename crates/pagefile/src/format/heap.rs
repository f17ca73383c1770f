//! The layout of heap.
