//! The command, end to end, on the files that real servers wrote. It needs no server.

mod archives;
mod backups;
mod bad_input;
mod cluster;
mod embedding;
mod figures;
mod formats;
mod places;
mod prior;
mod readme;
mod refusals;
mod released;
mod replay;
mod repositories;
mod support;
mod unix;
mod verify;
