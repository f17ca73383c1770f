//! Finds out whether WAL-G has encrypted its files, which neither their names nor the metadata show.

use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use pagefile::{FileSpan, ScanOptions};

use crate::error::{OpenCause, is_about_contents};
use crate::source::codec::Codec;
use crate::source::packing::{Cipher, Packing};
use crate::source::store::Store;
use crate::source::tar::BLOCK;

const KEY: &str = "WALG_LIBSODIUM_KEY";
const KEY_PATH: &str = "WALG_LIBSODIUM_KEY_PATH";
const TRANSFORM: &str = "WALG_LIBSODIUM_KEY_TRANSFORM";
/// The number of files that are tried before the key is reported as wrong.
pub(super) const FILES_TRIED: usize = 3;
/// This much of a file holds its first encrypted chunk, or the first bytes of a compressed stream.
const PROBE_BYTES: u64 = 64 << 10;

/// Returns the cipher of these files, or `None` if they are not encrypted. One readable file is
/// enough to decide, because the others may be damaged.
///
/// `is_expected` recognizes the first bytes of an unpacked file. `restore` is the shell command that
/// restores the backup.
pub(super) fn cipher_of(
    store: &Store,
    paths: &[PathBuf],
    compression: Option<&'static Codec>,
    is_expected: fn(&[u8; BLOCK]) -> bool,
    restore: Option<&str>,
) -> Result<Option<Cipher>, OpenCause> {
    let files = paths.iter().map(|it| store.find(it)).collect::<io::Result<Vec<_>>>()?;
    let packing = Packing { compression, cipher: None };
    packing.check_feature()?;
    // The cipher is authenticated, so a key that fits is proof.
    let key = Cipher::check_feature().and_then(|()| key_from_environment());
    if let Ok(Some(key)) = key {
        let packing = Packing { compression: None, cipher: Some(Cipher::Sodium(key)) };
        for file in &files {
            if head_of(file, &packing)?.is_some() {
                return Ok(packing.cipher);
            }
        }
    }
    // Encrypted files begin with random bytes. This also settles it for a window past the limit.
    let starts = files.iter().map(|it| it.read(0..1)).collect::<io::Result<Vec<_>>>()?;
    if starts.len() >= FILES_TRIED && starts.iter().all(|it| *it == starts[0]) {
        return Ok(None);
    }
    for file in &files {
        if Codec::of(file, Path::new(""))?.is_some()
            || head_of(file, &packing)?.is_some_and(|it| is_expected(&it))
        {
            return Ok(None);
        }
    }
    let Some(first) = paths.first().map(|it| it.display()) else { return Ok(None) };
    let mut others = "pgscan does not read WAL-G's other ciphers (GnuPG and cloud KMS)".to_owned();
    others.extend(restore.map(|it| format!("; restore such a backup with: {it}")));
    let what = if restore.is_some() { "this WAL-G backup".to_owned() } else { first.to_string() };
    if key?.is_none() {
        return Err(OpenCause::EncryptionKey(format!(
            "{what} is encrypted; if it uses libsodium, set {KEY} or {KEY_PATH}. {others}"
        )));
    }
    let variable = if variable(KEY).is_some() { KEY } else { KEY_PATH };
    Err(OpenCause::EncryptionKey(format!(
        "{variable} does not decrypt {what}: the key is wrong, or the backup uses another cipher. \
         {others}"
    )))
}

/// Returns the first unpacked bytes, filled up with zeros, if the file can be unpacked in this way.
fn head_of(file: &FileSpan, packing: &Packing) -> io::Result<Option<[u8; BLOCK]>> {
    let (input, mut head) = (file.slice(0..PROBE_BYTES).reader(&ScanOptions::new()), [0; BLOCK]);
    let copy =
        |plain: Box<dyn Read + Send>| io::copy(&mut plain.take(BLOCK as u64), &mut &mut head[..]);
    match packing.unpack(Box::new(input)).and_then(copy) {
        Ok(len) => Ok((len > 0).then_some(head)),
        Err(error) if is_about_contents(&error) || error.kind() == io::ErrorKind::OutOfMemory => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn variable(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|it| !it.is_empty())
}

/// Reads the key as WAL-G does, which trims only the text of a file. Without a transform, it
/// truncates the text to 32 bytes or pads it with zeros.
fn key_from_environment() -> Result<Option<[u8; 32]>, OpenCause> {
    let invalid = OpenCause::EncryptionKey;
    let mut text = match (variable(KEY), variable(KEY_PATH)) {
        (Some(key), _) => key.into_vec(),
        (None, Some(path)) => {
            let unreadable =
                |error| invalid(format!("{KEY_PATH} names {}: {error}", path.display()));
            fs::read(&path).map_err(unreadable)?.trim_ascii().to_vec()
        }
        (None, None) => return Ok(None),
    };
    let bytes = match env::var(TRANSFORM).unwrap_or_default().as_str() {
        "" | "none" => {
            text.resize(32, 0);
            Some(text)
        }
        "hex" => hex::decode(text.trim_ascii()).ok(),
        #[cfg(feature = "encryption")]
        "base64" => {
            base64::Engine::decode(&base64::prelude::BASE64_STANDARD, text.trim_ascii()).ok()
        }
        _ => return Err(invalid(format!("{TRANSFORM} must be none, hex or base64"))),
    };
    let why = || format!("{KEY} is not 32 bytes in the encoding that {TRANSFORM} names");
    bytes.and_then(|it| it.try_into().ok()).map(Some).ok_or_else(|| invalid(why()))
}
