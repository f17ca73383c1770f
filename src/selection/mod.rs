//! Which relations a job is for.

mod builder;
mod matcher;
mod resolve;
mod suggestions;

pub use self::builder::Selection;
pub(crate) use self::resolve::{Selected, Visit};
