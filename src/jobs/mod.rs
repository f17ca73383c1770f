//! The small jobs. Like those of `bloat` and `verify`, they are methods of [`Job`](crate::Job).

mod lookup;
mod nightly;
mod page;
mod scan;
pub(crate) mod statistics;

pub use self::lookup::{Lookups, Replay};
pub use self::page::{DecodedPage, HeapItem, PageBody};
pub use self::scan::{Query, Scanned};
pub use self::statistics::{Estimates, Prewarmed};
