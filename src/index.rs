//! The `index` job.

use btree_stats::{AccessMethod, Error, IndexScan, scan_index};
use pagefile::{ClusterState, Note, Relation, ScanOptions};

use crate::{RelationReport, Report, Status};

/// Reports the statistics of one index.
///
/// # Errors
/// As for [`scan_index`].
pub fn index_report(relation: &Relation, options: &ScanOptions) -> Result<Report, Error> {
    let IndexScan { access_method, stats, findings, io, .. } = scan_index(relation, options)?;
    let pagefile::Findings { problems, doubts, .. } = findings;
    let status = match (stats, access_method) {
        (Some(stats), _) => Status::Ok(stats),
        _ if !problems.is_empty() => Status::Damaged(problems),
        (None, None | Some(AccessMethod::Other)) => Status::Skipped(
            "not read, as its access method is not one of PostgreSQL's own".to_owned(),
        ),
        (None, Some(method)) => {
            Status::Skipped(format!("not read, as there are no statistics for {method} indexes"))
        }
    };

    let mut warnings: Vec<_> =
        relation.notes().iter().filter_map(|note| explain(note, relation)).collect();
    if let Some(cluster) = relation.cluster().filter(|cluster| !cluster.consistent) {
        let why = match cluster.control.state {
            ClusterState::ShutDown => "is a base backup".to_owned(),
            state => format!("is \"{state}\""),
        };
        warnings.push(format!(
            "the cluster {why}, so its files may lag behind its WAL; for exact figures, start a \
             server on the copy and stop it cleanly"
        ));
    }
    warnings.extend(doubts.listed().iter().map(ToString::to_string));
    warnings.extend(io.iter().flat_map(|io| &io.fallbacks).map(ToString::to_string));

    let row = RelationReport {
        path: relation.relative_path().unwrap_or(relation.path()).to_owned(),
        size: relation.fork().size(),
        access_method,
        status,
    };
    Ok(Report { cluster: relation.cluster().cloned(), relations: vec![row], warnings, io })
}

fn explain(note: &Note, relation: &Relation) -> Option<String> {
    let version = relation.version();
    Some(match note {
        Note::UnusableControlFile(path, error) => {
            format!("{} is not used: {error}", path.display())
        }
        Note::VersionFrom(path) => {
            format!("assuming PostgreSQL {version}, from {}", path.display())
        }
        Note::VersionAssumed => format!(
            "nothing says which version wrote the file: assuming PostgreSQL {version}; give --pg-version if \
             it is older, as 18 changed avg_leaf_density"
        ),
        Note::VersionOverruled(asked) => {
            format!("--pg-version {asked} is ignored: the control file says PostgreSQL {version}")
        }
        Note::ChecksumsUnknown => "checksums are not verified, as no control file says that pages \
                                   have them; if they do, give --checksums on"
            .to_owned(),
        _ => return None,
    })
}
