//! End-to-end tests of the command, on files that real servers wrote. They need no server.

mod archives;
mod backups;
mod bad_input;
mod cluster;
mod embedding;
mod figures;
mod formats;
mod interface;
mod places;
mod prior;
mod readme;
mod refusals;
mod replay;
mod repositories;
mod support;
mod unix;
mod verify;
