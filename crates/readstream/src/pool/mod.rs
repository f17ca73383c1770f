//! A cache of blocks that threads and streams share.

mod clock;
mod frame;
mod handles;
mod reader;
mod shared;
mod table;

pub(crate) use self::clock::BufferRing;
pub(crate) use self::frame::{Claimant, Frame, FrameStatus};
pub use self::handles::{BufferPool, Origin, PinnedPage};
pub use self::reader::PoolReader;
pub(crate) use self::shared::{Pool, PoolShare};
pub use self::table::PoolCounters;
