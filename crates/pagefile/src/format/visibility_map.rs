//! The layout of visibility_map.
