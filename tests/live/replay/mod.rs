//! WAL replay, against a server's recovery of the same copy.
