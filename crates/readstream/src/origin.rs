//! What a stream reads from.

use std::fmt;
use std::sync::Arc;

use crate::pool::Pool;
use crate::{BufferPool, Storage};

/// A [`Storage`], or a [`BufferPool`] in front of one. Converts from a storage, an `Arc` of one, and
/// a reference to a pool.
#[derive(Clone)]
pub struct Origin {
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) pool: Option<Arc<Pool>>,
}

impl<T: Storage> From<T> for Origin {
    fn from(storage: T) -> Self {
        Arc::new(storage).into()
    }
}

impl<T: Storage> From<Arc<T>> for Origin {
    fn from(storage: Arc<T>) -> Self {
        Self { storage, pool: None }
    }
}

impl From<Arc<dyn Storage>> for Origin {
    fn from(storage: Arc<dyn Storage>) -> Self {
        Self { storage, pool: None }
    }
}

impl From<&BufferPool> for Origin {
    fn from(pool: &BufferPool) -> Self {
        Self { storage: Arc::clone(&pool.0.storage), pool: Some(Arc::clone(&pool.0)) }
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut origin = f.debug_struct("Origin");
        origin.field("storage", &self.storage).field("pooled", &self.pool.is_some()).finish()
    }
}
