//! `verify`, against the server's own checking tools.
