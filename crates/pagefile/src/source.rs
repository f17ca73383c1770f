//! A fork with or without a buffer pool.

use std::sync::Arc;

use readstream::{BufferPool, Origin};

use crate::Fork;

/// A fork, and perhaps a buffer pool in front of it. Clones share the pool.
///
/// A read stream can be opened on a reference to it.
#[derive(Clone, Debug)]
pub struct PageSource {
    fork: Arc<Fork>,
    pool: Option<BufferPool>,
}

impl From<Arc<Fork>> for PageSource {
    fn from(fork: Arc<Fork>) -> Self {
        Self { fork, pool: None }
    }
}

impl PageSource {
    /// Puts an empty pool of this many blocks in front of `fork`.
    ///
    /// # Errors
    /// As for [`BufferPool::new`].
    pub fn pooled(fork: Arc<Fork>, frames: usize) -> Result<Self, readstream::Error> {
        Ok(Self { pool: Some(BufferPool::new(fork.clone(), frames)?), fork })
    }

    /// The fork.
    pub fn fork(&self) -> &Arc<Fork> {
        &self.fork
    }

    /// The pool.
    pub fn pool(&self) -> Option<&BufferPool> {
        self.pool.as_ref()
    }
}

impl From<&PageSource> for Origin {
    fn from(source: &PageSource) -> Self {
        source.pool().map_or_else(|| Arc::clone(&source.fork).into(), Self::from)
    }
}
