//! The layout of two_phase.
