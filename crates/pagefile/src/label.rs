//! `backup_label`, as `build_backup_content` writes it.

use std::io;
use std::path::Path;

use crate::files::Files;
use crate::position::Lsn;

/// The text of a backup's label.
#[derive(Clone, Debug)]
pub struct BackupLabel(String);

impl BackupLabel {
    /// The label's path within the data directory.
    pub const PATH: &str = "backup_label";

    /// A label with this text.
    pub fn new(text: &[u8]) -> Self {
        Self(String::from_utf8_lossy(text).into_owned())
    }

    /// Reads the label. Returns `None` if there is none.
    ///
    /// # Errors
    /// Fails if the label cannot be read, or if a manifest shows that it is missing.
    pub fn read(files: &dyn Files) -> io::Result<Option<Self>> {
        match files.read_small(Path::new(Self::PATH)) {
            Ok(bytes) => Ok(Some(Self::new(&bytes))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The value of a line such as `START TIME: 2026-01-31 02:00:07 UTC`.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The LSN at which the backup's WAL begins.
    pub fn start(&self) -> Option<Lsn> {
        Lsn::parse(self.field("START WAL LOCATION")?.split(' ').next()?)
    }

    /// The timeline on which the backup begins.
    pub fn timeline(&self) -> Option<u32> {
        self.field("START TIMELINE")?.parse().ok()
    }

    /// Whether the backup holds only the blocks that changed since an earlier backup.
    pub fn is_incremental(&self) -> bool {
        self.field("INCREMENTAL FROM LSN").is_some()
    }

    /// For an incremental backup, the start LSN and the timeline of the earlier backup.
    pub fn prior(&self) -> Option<(Lsn, Option<u32>)> {
        let timeline = self.field("INCREMENTAL FROM TLI").and_then(|text| text.parse().ok());
        Some((Lsn::parse(self.field("INCREMENTAL FROM LSN")?)?, timeline))
    }
}
