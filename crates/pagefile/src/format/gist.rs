//! The layout of gist.
