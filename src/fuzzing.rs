//! Entry points to private parsers, for the targets in `fuzz/`. Only `cargo fuzz` builds this
//! module.

use datadir::Encoding;
use pagefile::IndexDescriptor;

use crate::keys::KeyParser;
pub use crate::plan::scratch::Scratch;
pub use crate::verify::index::{EntryCheck, StructureCheck, StructureOutcome};
use crate::{KeyFormat, KeyList, Pattern};

/// Parses `bytes` as a list of keys, and as a bound.
pub fn keys(index: &IndexDescriptor, encoding: Encoding, format: KeyFormat, bytes: &[u8]) {
    let mut parser = KeyParser::new(index, encoding);
    let _ = parser.list(&KeyList::new("keys", bytes).format(format));
    let _ = parser.bound("bound", &String::from_utf8_lossy(bytes));
}

/// Matches `pattern` against a name.
pub fn pattern(pattern: &Pattern, name: &str) {
    let _ = (pattern.matches_database(name), pattern.can_match_in(name), pattern.similarity(name));
}

/// Checks the tuples of a table, packs its rows, and looks up every TID in its row map.
pub fn table(
    transactions: &std::sync::Arc<heapscan::Transactions>,
    fork: &std::sync::Arc<pagefile::Fork>,
    columns: &[pagefile::Column],
) {
    use heapscan::rewrite::{Rewrite, TableDefinition};
    use pagefile::{BlockNumber, Fold, Page, ScanOptions, Tid};

    use crate::plan::row_fold::RowFold;
    use crate::verify::heap::TupleRules;

    struct Checked<'a>(&'a TupleRules, RowFold<Rewrite>);

    impl Fold for Checked<'_> {
        type Error = heapscan::HeapPageError;

        fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), Self::Error> {
            let _ = self.0.check_headers(page);
            for (number, tuple) in heapscan::HeapPage::parse(page)?.tuples().flatten() {
                let _ = self.0.check_values(number, tuple);
            }
            self.1.add(block, page)
        }

        fn skip(&mut self, block: BlockNumber) {
            self.1.skip(block);
        }

        fn merge(&mut self, next: Self) {
            self.1.merge(next.1);
        }
    }

    let rules = TupleRules {
        columns: Some(columns.into()),
        next_xid: None,
        frozen_xid: Some(3),
        multixacts: Some(1..9),
    };
    let definition = TableDefinition { columns: columns.into(), ..TableDefinition::default() };
    let rewrite = Rewrite::new(&definition.into(), fork.layout().block_size());
    let scratch = Scratch::new(1000);
    let new_fold = || Checked(&rules, RowFold::new(transactions, fork, &scratch, rewrite.clone()));
    let Ok((folded, _)) = fork.scan(&ScanOptions::new(), new_fold) else { return };
    let map = folded.fold.1.finish().0.view().lookup();
    for block in 0..=fork.block_count() {
        (0..300).for_each(|offset| _ = map.get(Tid { block, offset }));
    }
}
