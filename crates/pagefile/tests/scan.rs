//! Tests the order in which a scan adds pages and merges folds.

use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::sync::Arc;

use pagefile::{BlockNumber, Fold, Fork, Layout, Page, PageChecks, ScanOptions};

/// The blocks of each fold that was merged in.
#[derive(Debug, PartialEq)]
struct Parts(Vec<Vec<BlockNumber>>);

impl Fold for Parts {
    type Error = Infallible;

    fn add(&mut self, block: BlockNumber, _: Page<'_>) -> Result<(), Infallible> {
        self.0[0].push(block);
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.0.extend(next.0);
    }
}

#[test]
fn chunks_and_their_order_do_not_depend_on_the_number_of_threads() {
    for blocks in [0, 1, 4096, 30_001] {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(u64::from(blocks) * 1024).unwrap();
        let checks = PageChecks::new(Layout::new(1024, 1 << 20).unwrap()).checksums(true);
        let fork = Arc::new(Fork::open(file.path(), checks).unwrap());
        let scan = |threads| {
            let options = ScanOptions::new().threads(NonZeroUsize::new(threads).unwrap());
            fork.scan(&options, || Parts(vec![Vec::new()])).unwrap().0.fold
        };
        let alone = scan(1);
        assert_eq!(alone.0.concat(), Vec::from_iter(0..blocks));
        assert!(scan(2) == alone && scan(9) == alone);
    }
}
