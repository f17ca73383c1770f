//! Takes the place of `icu.rs` without the feature `icu`.

use std::io;
use std::path::Path;

use pagefile::Collation;

use super::ValueOrder;
use super::libraries::Lower;

const NOT_BUILT: &str = "this program was built without the Cargo feature icu";

#[derive(Clone, Copy)]
pub(super) enum Icu {}

pub(super) fn find() -> Result<Icu, String> {
    Err(NOT_BUILT.to_owned())
}

pub(super) fn load(_: &Path) -> io::Result<Icu> {
    Err(io::Error::other(NOT_BUILT))
}

pub(super) fn version(icu: Icu, _: &Collation) -> Result<String, String> {
    match icu {}
}

pub(super) fn order(icu: Icu, _: &Collation) -> Result<ValueOrder, String> {
    match icu {}
}

pub(super) fn lower(icu: Icu, _: &Collation) -> Result<Lower, String> {
    match icu {}
}
