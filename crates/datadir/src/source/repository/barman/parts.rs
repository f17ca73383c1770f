//! Opens a backup in the cloud, whose files are in `data.tar` and `OID.tar`. An archive that grows
//! too large continues in `data_0001.tar` and so on.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::{Oid, Problem, ProblemKind};

use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::tar::Parts;

/// Returns whether a folder with these files holds a backup in this form.
pub(super) fn has_parts(names: &[String]) -> bool {
    names.iter().any(|name| name.starts_with("data") && name.contains(".tar"))
}

/// Takes the first pass over the archives among `names`, which are the files in `folder`.
pub(super) fn open_parts(
    folder: &Path,
    names: &[String],
    tablespaces: &[Oid],
    options: &OpenOptions,
) -> Result<Arc<Parts>, OpenCause> {
    // The folder itself is the key of the whole copy.
    let key = folder.join("data.tar");
    if let Some(opened) = options.store.shared(&key) {
        return Ok(opened);
    }
    let (mut paths, mut stems) = (Vec::new(), Vec::new());
    for name in names {
        let Some((stem, _)) = name.split_once(".tar") else { continue };
        let within = match stem.split('_').next().unwrap_or(stem) {
            "data" => PathBuf::new(),
            oid => Path::new("pg_tblspc").join(oid),
        };
        paths.push((within, folder.join(name)));
        stems.push(stem.to_owned());
    }
    let mut parts = Parts::open(folder.to_owned(), &paths, None, options)?;
    let before = |stem: &String| {
        let (first, number) = stem.split_once('_')?;
        match number.parse::<u32>().ok()?.checked_sub(1)? {
            0 => Some(first.to_owned()),
            number => Some(format!("{first}_{number:04}")),
        }
    };
    let expected = tablespaces.iter().map(Oid::to_string).chain(stems.iter().filter_map(before));
    for stem in expected.filter(|it| !stems.contains(it)) {
        let problem = Problem::of_file(folder, format!("the archive {stem}.tar is missing"));
        parts.record_loss(problem.with_kind(ProblemKind::Missing));
    }
    Ok(options.store.share(&key, parts))
}
