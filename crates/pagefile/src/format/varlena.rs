//! The layout of varlena.
