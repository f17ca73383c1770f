//! Finds libicu, and uses it as `pg_locale_icu.c` does.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::env::consts::DLL_SUFFIX;
use std::error::Error;
use std::ffi::{CStr, CString};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::{fs, io};

use pagefile::Collation;

use super::ValueOrder;
pub(super) use super::ffi::Icu;
use super::ffi::IcuCollator;
use super::libraries::{Lower, c_name};

/// With an older ICU, a server has to apply the attributes in a locale's name itself.
const MAJOR_VERSIONS: RangeInclusive<u32> = 55..=120;
/// The three parts of ICU. Each needs those before it.
const PARTS: [&str; 3] = ["libicudata", "libicuuc", "libicui18n"];
const UTF8: &CStr = c"UTF-8";

/// The names of ICU's functions end in its major version, unless it was built otherwise.
fn suffixes() -> impl Iterator<Item = String> {
    MAJOR_VERSIONS.rev().map(|major| format!("_{major}")).chain([String::new()])
}

/// Loads the newest libicu that the dynamic linker finds.
pub(super) fn find() -> Result<Icu, String> {
    let name = |major| match DLL_SUFFIX {
        ".so" => format!("{}.so.{major}", PARTS[2]),
        other => format!("{}.{major}{other}", PARTS[2]),
    };
    let found =
        MAJOR_VERSIONS.rev().find_map(|it| Icu::load(name(it).as_ref(), suffixes()).ok()?);
    found.ok_or_else(|| "ICU (libicui18n) is not installed on this machine".to_owned())
}

/// Loads the libicu of which `path` is one part, or the newest one in the directory `path`.
pub(super) fn load(path: &Path) -> io::Result<Icu> {
    let not_icu = || io::Error::other("expected libicui18n 55 or later, or its directory");
    let ending = |file: &Path| {
        let name = file.file_name()?.to_str()?;
        PARTS.iter().find_map(|part| name.strip_prefix(part)).map(str::to_owned)
    };
    let is_shared_icu = |file: &PathBuf| ending(file).is_some_and(|it| it.contains(DLL_SUFFIX));
    let file = match path.is_dir() {
        true => fs::read_dir(path)?.flatten().map(|it| it.path()).filter(is_shared_icu).max(),
        false => Some(path.to_owned()),
    };
    let file = fs::canonicalize(file.ok_or_else(not_icu)?)?;
    let ending = ending(&file).ok_or_else(not_icu)?;
    // The dynamic linker would not look for the earlier parts in this directory.
    let [.., last] = PARTS.map(|part| {
        Icu::load(file.with_file_name(format!("{part}{ending}")).as_os_str(), suffixes())
    });
    let explain = |error: libloading::Error| {
        io::Error::other(error.source().map_or(error.to_string(), ToString::to_string))
    };
    last.map_err(explain)?.ok_or_else(not_icu)
}

fn open(icu: Icu, collation: &Collation) -> Result<IcuCollator, String> {
    let collator = c_name(&collation.locale).and_then(|name| icu.open(&name));
    collator.ok_or_else(|| format!("ICU cannot open the locale \"{}\"", collation.locale))
}

/// Follows `get_collation_actual_version_icu` and `u_versionToString`.
pub(super) fn version(icu: Icu, collation: &Collation) -> Result<String, String> {
    let numbers = open(icu, collation)?.version();
    let count = numbers.iter().rposition(|&it| it != 0).map_or(0, |last| last + 1).max(2);
    Ok(Vec::from_iter(numbers[..count].iter().map(u8::to_string)).join("."))
}

/// Converts between a database's encoding and UTF-8.
#[derive(Clone)]
struct Converter {
    icu: Icu,
    /// This is `None` for UTF-8.
    encoding: Option<CString>,
}

impl Converter {
    fn new(icu: Icu, encoding: &str) -> Result<Self, String> {
        // ICU knows the other encodings of `pg_enc2icu_tbl` by PostgreSQL's names.
        let name = match encoding {
            "UTF8" => return Ok(Self { icu, encoding: None }),
            "LATIN7" => "ISO-8859-13".to_owned(),
            other => other.replace("WIN", "CP"),
        };
        let name = c_name(&name).filter(|name| icu.convert(b"a", name, UTF8).is_some());
        let name = name.ok_or_else(|| format!("ICU does not know the encoding {encoding}"))?;
        Ok(Self { icu, encoding: Some(name) })
    }

    #[inline]
    fn to_utf8<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let encoding = self.encoding.as_ref().filter(|_| !text.is_ascii());
        encoding.and_then(|it| self.icu.convert(text, it, UTF8)).map_or(text.into(), Cow::Owned)
    }

    fn to_utf16(&self, text: &[u8]) -> Vec<u16> {
        String::from_utf8_lossy(&self.to_utf8(text)).encode_utf16().collect()
    }

    fn to_stored(&self, text: &[u16]) -> Option<Vec<u8>> {
        let text = String::from_utf16_lossy(text).into_bytes();
        match &self.encoding {
            Some(encoding) => self.icu.convert(&text, UTF8, encoding),
            None => Some(text),
        }
    }
}

pub(super) fn order(icu: Icu, collation: &Collation) -> Result<ValueOrder, String> {
    let (mut collator, converter) =
        (open(icu, collation)?, Converter::new(icu, collation.encoding)?);
    match collation.rules.as_deref() {
        None => return Err("its rules are too long to be read from the catalogs".to_owned()),
        Some("") => {}
        Some(rules) => {
            let tailored = collator.with_rules(rules, collation.rules_set_strength);
            collator = tailored.ok_or("this ICU does not accept its rules")?;
        }
    }
    let both = std::sync::Arc::new((collator, converter));
    let shared = both.clone();
    let compare = move |a: &[u8], b: &[u8]| -> Ordering {
        let (collator, converter) = &*shared;
        collator.compare(&converter.to_utf8(a), &converter.to_utf8(b))
    };
    Ok(match collation.deterministic {
        true => ValueOrder::breaking_ties(compare),
        false => ValueOrder::new(compare).normalizing(move |text, out| {
            let (collator, converter) = &*both;
            out.extend(collator.sort_key(&converter.to_utf16(text)).as_deref().unwrap_or(text));
        }),
    })
}

/// Follows `strlower_icu`.
pub(super) fn lower(icu: Icu, collation: &Collation) -> Result<Lower, String> {
    let converter = Converter::new(icu, collation.encoding)?;
    let locale = c_name(&collation.locale).ok_or("its locale has no valid name")?;
    Ok(Box::new(move |text| {
        // In every locale, ASCII is converted as usual except for the Turkish I.
        if text.is_ascii() && !text.contains(&b'I') {
            return text.to_ascii_lowercase();
        }
        let lowered = icu.lower(&converter.to_utf16(text), &locale);
        lowered.and_then(|it| converter.to_stored(&it)).unwrap_or_else(|| text.into())
    }))
}
