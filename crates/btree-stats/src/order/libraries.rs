//! Opens a collation in this machine's C library or ICU.

use std::collections::HashMap;
use std::ffi::CString;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::{fmt, io};

use pagefile::parallel::lock;
use pagefile::{Collation, Provider};

use super::ffi::{Locale, libc_version};
use super::{ValueOrder, icu};

/// Converts text to lower case.
pub(super) type Lower = Box<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

/// The libraries that compare text: this machine's C library, and one version of ICU.
///
/// Clones share the collations that have been opened.
#[derive(Clone, Default)]
pub struct CollationLibraries(Arc<Shared>);

#[derive(Default)]
struct Shared {
    icu: OnceLock<Result<icu::Icu, String>>,
    /// A cluster has thousands of indexes for each collation, and opening one reads files.
    orders: Mutex<HashMap<Collation, Result<ValueOrder, String>>>,
}

impl CollationLibraries {
    /// Returns this machine's libraries. The newest ICU is loaded when a collation first needs it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Like [`new`](Self::new), with the ICU at `path`: the file `libicui18n`, or its directory.
    ///
    /// This runs the code of that library, which stays loaded until the process ends.
    ///
    /// # Errors
    /// If the library cannot be loaded or is not ICU, or without the Cargo feature `icu`.
    pub fn with_icu(path: impl AsRef<Path>) -> io::Result<Self> {
        let icu = OnceLock::from(Ok(icu::load(path.as_ref())?));
        Ok(Self(Arc::new(Shared { icu, ..Shared::default() })))
    }

    /// Returns the version that a server would record for `collation` with these libraries, or `None`
    /// if the library is missing or has no version.
    pub fn version(&self, collation: &Collation) -> Option<String> {
        match collation.provider {
            Provider::Icu => icu::version(self.icu().ok()?, collation).ok(),
            Provider::Libc => libc_version(),
            _ => collation.version.clone(),
        }
    }

    /// Whether the catalogs show that the server had the same version of the collation's library.
    pub fn is_recorded_version(&self, collation: &Collation) -> bool {
        collation.version.is_some() && collation.version == self.version(collation)
    }

    fn icu(&self) -> Result<icu::Icu, String> {
        self.0.icu.get_or_init(icu::find).clone()
    }

    /// Follows `varstr_cmp`. The error says why the collation cannot be opened.
    pub(super) fn order(&self, collation: &Collation) -> Result<ValueOrder, String> {
        let open = || match collation.provider {
            Provider::Icu => icu::order(self.icu()?, collation),
            _ => {
                let locale = open_locale(&collation.locale)?;
                Ok(ValueOrder::breaking_ties(move |a, b| locale.compare(a, b)))
            }
        };
        let order = lock(&self.0.orders).entry(collation.clone()).or_insert_with(open).clone();
        order.map_err(|why| format!("{collation} cannot be used: {why}"))
    }

    /// Follows `str_tolower` for a database's default collation.
    pub(super) fn lower(&self, collation: &Collation) -> Result<Lower, String> {
        let open = || -> Result<Lower, String> {
            let is_multibyte = ["EUC", "MULE"].iter().any(|it| collation.encoding.starts_with(it));
            Ok(match collation.provider {
                Provider::Icu => icu::lower(self.icu()?, collation)?,
                Provider::Libc if !collation.classifies_by_libc() => {
                    Box::new(<[u8]>::to_ascii_lowercase)
                }
                Provider::Builtin if collation.locale == "C" => {
                    Box::new(<[u8]>::to_ascii_lowercase)
                }
                Provider::Libc if collation.encoding == "UTF8" => {
                    let locale = open_locale(&collation.ctype)?;
                    Box::new(move |text| {
                        let text = String::from_utf8_lossy(text);
                        String::from_iter(text.chars().map(|it| locale.lower_char(it))).into()
                    })
                }
                Provider::Libc if !is_multibyte => {
                    let locale = open_locale(&collation.ctype)?;
                    let lower = move |&byte: &u8| match byte {
                        ..0x80 => byte.to_ascii_lowercase(),
                        _ => locale.lower_byte(byte),
                    };
                    Box::new(move |text| text.iter().map(&lower).collect())
                }
                _ => return Err("only a server knows how it converts text to lower case".into()),
            })
        };
        open().map_err(|why| format!("{collation} cannot be used for citext: {why}"))
    }
}

impl fmt::Debug for CollationLibraries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CollationLibraries").finish_non_exhaustive()
    }
}

/// The name comes from the input. As a path, it could make a library load any file as a locale.
pub(super) fn c_name(name: &str) -> Option<CString> {
    CString::new(name).ok().filter(|_| !name.contains('/'))
}

fn open_locale(name: &str) -> Result<Locale, String> {
    // An empty name would stand for the locale of our own environment.
    let locale = c_name(name).filter(|it| !it.is_empty()).and_then(|it| Locale::open(&it));
    locale.ok_or_else(|| format!("the locale \"{name}\" is not installed on this machine"))
}
