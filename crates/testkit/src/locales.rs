//! Locales of the C library that are compiled for a test, and found through `LOCPATH`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use tempfile::TempDir;

use crate::process;

/// A psql script that fills a database as an application would. The variable `rows` sets its size.
/// It needs a server with ICU.
pub const APPLICATION: &str = include_str!("application.sql");

/// A directory of locales.
#[derive(Debug)]
pub struct Locales(TempDir);

impl Locales {
    /// Returns a directory that has `en_US.UTF-8`.
    pub fn with_en_us() -> Self {
        let locales =
            Self(TempDir::with_prefix("pgscan-locales-").expect("cannot make a directory"));
        process::give_to_server(locales.path());
        locales.install("en_US", "en_US.UTF-8");
        locales
    }

    /// The value for `LOCPATH`.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Installs the rules of `source`, such as `cs_CZ`, under `name`, which ends in the character set.
    pub fn install(&self, source: &str, name: &str) {
        // `localedef` takes seconds, so each result is kept as a tar archive.
        static COMPILED: Mutex<BTreeMap<String, Vec<u8>>> = Mutex::new(BTreeMap::new());
        let (_, charset) = name.split_once('.').expect("the name has no character set");
        let (target, archive): (PathBuf, _) =
            (self.path().join(name), self.path().join("locale.tar"));
        let mut compiled = COMPILED.lock().expect("an earlier localedef has failed");
        let bytes = compiled.entry(format!("{source}.{charset}")).or_insert_with(|| {
            process::run(
                Command::new("localedef").args(["-i", source, "-f", charset]).arg(&target),
            );
            process::sh(&target, "tar -cf ../locale.tar .");
            fs::read(&archive).expect("cannot read the locale")
        });
        fs::write(&archive, bytes)
            .and_then(|()| fs::create_dir_all(&target))
            .expect("cannot write the locale");
        process::sh(&target, "tar -xf ../locale.tar");
    }
}
