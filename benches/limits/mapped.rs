//! Compares our folds over a memory mapping, which copies nothing, with the server's best case: a
//! repeated query on pages in `shared_buffers`. Neither verifies checksums.
//!
//! pgscan itself maps nothing, as a file that is truncated or cannot be read would kill it with SIGBUS.

use std::ops::Range;

use lab::cache::{self, State};
use lab::{BLOCK_SIZE, Goal, Index, Lab, Sample, Server, Table, Trial, bare};
use pagefile::{Fold, Page};

use crate::time_command;

pub fn measure(lab: &Lab, index: &Index) {
    let Some(server) = index.server(lab) else { return compare(lab, index, None) };
    let name = &index.relation.name;
    server.with_shared_buffers((index.relation.fork.size() >> 20) + 256, || {
        let pages = server.sql(&format!("SELECT pg_prewarm('{name}')"));
        compare(lab, index, Some(server));
        let held = server.sql(&format!(
            "SELECT count(*) FROM pg_buffercache WHERE relfilenode = pg_relation_filenode('{name}')"
        ));
        assert_eq!(held, pages, "the index did not stay in shared_buffers");
    });
}

fn compare(lab: &Lab, index: &Index, server: Option<&Server>) {
    let (files, bytes) = (&index.relation.files, index.relation.fork.size());
    let command = || time_command(index, "--checksums off");
    let query = |server: &Server, times: usize| {
        let (sample, row) = server.time(&vec![index.query(); times].join("\n"));
        index.check_text(&row);
        sample
    };
    if let Some(server) = server {
        let mut trial = State::Cached.trial("cached, no checksums", files).bytes(bytes).finer(2);
        trial.cell("PostgreSQL, new connection", || query(server, 1));
        trial.cell("pgscan index --checksums off", command).against("PostgreSQL", Goal::Speed(2.0));
        lab.run(trial);
    }

    let mut folios = Table::new("mapped: the size of the folios", ["% of the index in huge pages"]);
    folios.row([format!("{:.0}", 100.0 * cache::load_in_large_folios(files))]);
    lab.table(&folios);
    let mut trial = Trial::new("mapped").bytes(bytes).before_each(|| State::Cached.restore(files));
    trial.cell("pgscan index --checksums off", command);
    trial
        .cell("folds over a mapping, all CPUs", || fold_mapped(index, lab::cpus()))
        .against("PostgreSQL", Goal::Speed(3.0));
    trial
        .cell("folds over a mapping, one CPU", || fold_mapped(index, 1))
        .against("PostgreSQL", None);
    if let Some(server) = server {
        trial.cell("PostgreSQL, repeated", || query(server, 3));
    }
    lab.run(trial);
}

/// The time includes mapping and unmapping.
fn fold_mapped(index: &Index, threads: usize) -> Sample {
    let (sample, fold) = Sample::of(|| {
        let segments: Vec<_> =
            index.relation.open_files(State::Cached).iter().map(cache::map).collect();
        let fold_share = |share: Range<u32>| {
            let ((segment, offset), mut fold) = (bare::locate(share.start), index.fold());
            for (block, page) in share.clone().zip(segments[segment][offset..].chunks(BLOCK_SIZE)) {
                fold.add(block, Page::parse(page).expect("no page"))
                    .expect("no page of this index");
            }
            (share.start, fold)
        };
        let parts =
            index.relation.share_out(threads, |shares| Vec::from_iter(shares.map(fold_share)));
        let mut parts: Vec<_> = parts.into_iter().flatten().collect();
        parts.sort_by_key(|(first, _)| *first);
        let mut whole = index.fold();
        parts.into_iter().for_each(|(_, part)| whole.merge(part));
        whole
    });
    index.check(&fold);
    sample
}
