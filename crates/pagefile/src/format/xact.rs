//! The layout of xact.
