//! Finds out whether a WAL-G backup is encrypted. Neither its file names nor its metadata show
//! that.

use std::env;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;

use pagefile::{FileSpan, ScanOptions};

use crate::source::compression::Packing;
use crate::source::encryption::Cipher;
use crate::source::error::{Error, is_about_contents};
use crate::source::tar::Format;

const KEY: &str = "WALG_LIBSODIUM_KEY";
const TRANSFORM: &str = "WALG_LIBSODIUM_KEY_TRANSFORM";
/// This much of a part holds its header and its first encrypted chunk.
const PROBE_BYTES: u64 = 64 << 10;

/// Returns the cipher of these parts, or `None` if they are not encrypted. One readable part is
/// enough to decide, because the others may be damaged.
pub(super) fn cipher_of(parts: &[FileSpan], restore: &str) -> Result<Option<Cipher>, Error> {
    for part in parts {
        if Format::of(part)?.is_some() {
            return Ok(None);
        }
    }
    let others = format!(
        "pgscan does not read WAL-G's other ciphers (GnuPG and cloud KMS); restore such a \
         backup with: {restore}"
    );
    Cipher::check_feature()?;
    let Some(key) = key_from_environment()? else {
        return Err(Error::Key(format!(
            "this WAL-G backup is encrypted; if it uses libsodium, set {KEY}. {others}"
        )));
    };
    let packing = Packing { compression: None, cipher: Some(Cipher::Sodium(key)) };
    for part in parts {
        let input = Box::new(part.slice(0..PROBE_BYTES).reader(&ScanOptions::new()));
        match packing.unpack(input).and_then(|mut plain| plain.read_exact(&mut [0])) {
            Ok(()) => return Ok(packing.cipher),
            Err(error) if is_about_contents(&error) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(Error::Key(format!(
        "{KEY} does not decrypt this WAL-G backup: the key is wrong, or the backup uses \
         another cipher. {others}"
    )))
}

/// Reads the key from the environment. Without a transform, WAL-G truncates the text to 32 bytes or
/// pads it with zeros.
fn key_from_environment() -> Result<Option<[u8; 32]>, Error> {
    let Some(text) = env::var_os(KEY).filter(|it| !it.is_empty()) else { return Ok(None) };
    let mut text = text.into_vec().trim_ascii().to_vec();
    let bytes = match env::var(TRANSFORM).unwrap_or_default().as_str() {
        "" | "none" => {
            text.resize(32, 0);
            Some(text)
        }
        "hex" => hex::decode(text).ok(),
        #[cfg(feature = "encryption")]
        "base64" => base64::Engine::decode(&base64::prelude::BASE64_STANDARD, text).ok(),
        _ => return Err(Error::Key(format!("{TRANSFORM} must be none, hex or base64"))),
    };
    let invalid =
        || Error::Key(format!("{KEY} is not 32 bytes in the encoding that {TRANSFORM} names"));
    bytes.and_then(|it| it.try_into().ok()).map(Some).ok_or_else(invalid)
}
