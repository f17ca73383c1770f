//! What the libraries have noticed, in sentences for the user of the command.

use datadir::DataDir;
use heapscan::Transactions;
use pagefile::{Cluster, ClusterState, MajorVersion, Note, Problems, Relation};

/// More of one relation would only hide the others.
const MOST_DOUBTS: usize = 10;

pub(crate) fn of_file(file: &Relation) -> Vec<String> {
    let version = file.version();
    let explain = |note: &Note| {
        Some(match note {
            Note::UnusableControlFile { path, cause, .. } => {
                format!("{} is not used: {cause}", path.display())
            }
            Note::VersionFrom(path) => {
                format!("assuming PostgreSQL {version}, from {}", path.display())
            }
            Note::VersionAssumed => format!(
                "nothing says which version wrote the file: assuming PostgreSQL {version}; give \
                 --pg-version if it is older, as 18 counts free space differently"
            ),
            Note::VersionOverruled(asked) => overruled(*asked, version),
            Note::ChecksumsUnknown => "checksums are not verified, as no control file says that \
                                       pages have them; if they do, give --checksums on"
                .to_owned(),
            _ => return None,
        })
    };
    file.notes().iter().filter_map(explain).chain(file.cluster().and_then(of_state)).collect()
}

pub(crate) fn of_data_dir(dir: &DataDir, asked: Option<MajorVersion>) -> Vec<String> {
    use datadir::Note;
    let explain = |note: &Note| {
        Some(match note {
            Note::FoundAt(root) if dir.named_database().is_some() => {
                format!("reading one database of the data directory {}", root.display())
            }
            Note::FoundAt(root) => format!("reading the data directory {}", root.display()),
            Note::ServerRunning(pid) => format!(
                "a server (process {pid}) is running on this directory, so files change while they \
                 are read, and the reading loads its disk"
            ),
            Note::TablespaceNotCopied(place) => format!(
                "a tablespace is read from {}, which seems to hold the original cluster's files and \
                 not the copy's; if so, give --tablespace-mapping {0}=COPY",
                place.display()
            ),
            Note::UnusedMapping(old) => {
                format!("--tablespace-mapping: no tablespace is in {}", old.display())
            }
            _ => return None,
        })
    };
    let version = dir.cluster().control.version;
    let asked = asked.filter(|&asked| asked != version).map(|asked| overruled(asked, version));
    dir.notes().iter().filter_map(explain).chain(asked).chain(of_state(dir.cluster())).collect()
}

fn overruled(asked: MajorVersion, version: MajorVersion) -> String {
    format!("--pg-version {asked} is ignored: the control file says PostgreSQL {version}")
}

/// A server started on a copy writes wherever the copy's links and settings lead.
fn of_state(cluster: &Cluster) -> Option<String> {
    let state = cluster.control.state;
    let what = match state {
        _ if cluster.is_backup => "is a base backup".to_owned(),
        ClusterState::ShutDown => return None,
        state => format!("is \"{state}\""),
    };
    let is_standby =
        matches!(state, ClusterState::ShutDownInRecovery | ClusterState::InArchiveRecovery);
    Some(format!(
        "the cluster {what}, so its files may lag behind its WAL; for exact figures, start a server \
         on a spare copy (with its own tablespaces, and archive_mode=off){} and stop it cleanly",
        if is_standby { ", promote it," } else { "" }
    ))
}

/// For a job that has judged tuples.
pub(crate) fn of_transactions(transactions: &Transactions) -> Vec<String> {
    let assumed = transactions.has_assumed().then(|| {
        "there is no pg_xact to read, so where hint bits do not tell, transactions are taken to have \
         committed; for exact figures, name the data directory"
            .to_owned()
    });
    let unread = transactions.problems().iter().map(|problem| {
        format!("{problem}; rows that prepared transactions inserted may count as dead")
    });
    unread.chain(assumed).collect()
}

/// `about` is empty, or the name of a relation and a colon.
pub(crate) fn of_doubts(about: &str, doubts: &Problems) -> Vec<String> {
    let first = doubts.listed().iter().take(MOST_DOUBTS);
    let mut lines: Vec<_> = first.map(|doubt| format!("{about}{doubt}")).collect();
    if let (more @ 1.., Some(last)) = (doubts.count() - lines.len() as u64, lines.last_mut()) {
        last.push_str(&format!(" (and {more} more)"));
    }
    lines
}
