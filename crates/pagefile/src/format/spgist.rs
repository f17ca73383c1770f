//! The layout of spgist.
