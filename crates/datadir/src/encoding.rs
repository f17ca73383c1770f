//! The encodings that a database can have.

use std::fmt::{self, Write};

use encoding_rs as web;

/// A database's encoding. It displays as PostgreSQL's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding(pub(crate) u32);

/// The encodings in the order of `pg_enc`, each with its decoder. SQL_ASCII is decoded as UTF-8
/// where possible. In other encodings that have no decoder, bytes outside ASCII are shown in
/// hexadecimal.
///
/// `encoding_rs` has no LATIN1 or LATIN5. The Windows code pages that replace them differ only in
/// the bytes that are control characters in the LATIN encodings.
static ENCODINGS: [(&str, Option<&web::Encoding>); 35] = [
    ("SQL_ASCII", None),
    ("EUC_JP", Some(web::EUC_JP)),
    ("EUC_CN", Some(web::GBK)),
    ("EUC_KR", Some(web::EUC_KR)),
    ("EUC_TW", None),
    ("EUC_JIS_2004", Some(web::EUC_JP)),
    ("UTF8", None),
    ("MULE_INTERNAL", None),
    ("LATIN1", Some(web::WINDOWS_1252)),
    ("LATIN2", Some(web::ISO_8859_2)),
    ("LATIN3", Some(web::ISO_8859_3)),
    ("LATIN4", Some(web::ISO_8859_4)),
    ("LATIN5", Some(web::WINDOWS_1254)),
    ("LATIN6", Some(web::ISO_8859_10)),
    ("LATIN7", Some(web::ISO_8859_13)),
    ("LATIN8", Some(web::ISO_8859_14)),
    ("LATIN9", Some(web::ISO_8859_15)),
    ("LATIN10", Some(web::ISO_8859_16)),
    ("WIN1256", Some(web::WINDOWS_1256)),
    ("WIN1258", Some(web::WINDOWS_1258)),
    ("WIN866", Some(web::IBM866)),
    ("WIN874", Some(web::WINDOWS_874)),
    ("KOI8R", Some(web::KOI8_R)),
    ("WIN1251", Some(web::WINDOWS_1251)),
    ("WIN1252", Some(web::WINDOWS_1252)),
    ("ISO_8859_5", Some(web::ISO_8859_5)),
    ("ISO_8859_6", Some(web::ISO_8859_6)),
    ("ISO_8859_7", Some(web::ISO_8859_7)),
    ("ISO_8859_8", Some(web::ISO_8859_8)),
    ("WIN1250", Some(web::WINDOWS_1250)),
    ("WIN1253", Some(web::WINDOWS_1253)),
    ("WIN1254", Some(web::WINDOWS_1254)),
    ("WIN1255", Some(web::WINDOWS_1255)),
    ("WIN1257", Some(web::WINDOWS_1257)),
    ("KOI8U", Some(web::KOI8_U)),
];

impl Encoding {
    pub(crate) const UTF8: Self = Self(6);

    fn row(self) -> (&'static str, Option<&'static web::Encoding>) {
        ENCODINGS.get(self.0 as usize).copied().unwrap_or(("unknown", None))
    }

    pub(crate) fn name(self) -> &'static str {
        self.row().0
    }

    /// Encodes `text`. Returns `None` if it has a character that cannot be encoded.
    pub fn encode(self, text: &str) -> Option<Vec<u8>> {
        match self.row() {
            (name, _) if text.is_ascii() || ["UTF8", "SQL_ASCII"].contains(&name) => {
                Some(text.into())
            }
            // The encoder substitutes characters that it cannot encode, and may support more
            // characters than the server. Decoding the result checks it.
            (_, encoder) => {
                Some(encoder?.encode(text).0.into()).filter(|it: &Vec<_>| self.decode(it) == text)
            }
        }
    }

    /// Returns the stored bytes of a name if they differ from its UTF-8 form. SQL statements must
    /// use the stored bytes.
    pub(crate) fn bytes_to_keep(self, bytes: &[u8]) -> Option<Box<[u8]>> {
        (!bytes.is_ascii() && self.decode(bytes).as_bytes() != bytes).then(|| bytes.into())
    }

    /// Decodes `bytes`. An invalid byte becomes an escape such as `\xE9`, so that different names
    /// stay different.
    pub fn decode(self, bytes: &[u8]) -> String {
        let (name, decoder) = self.row();
        let is_decodable = !bytes.is_ascii() && (name != "EUC_JIS_2004" || is_in_jis_x_0208(bytes));
        if let Some(decoder) = decoder.filter(|_| is_decodable) {
            let decode = |bytes: &[u8]| {
                decoder.decode_without_bom_handling_and_without_replacement(bytes).map(String::from)
            };
            let latin = |&byte: &u8| match byte {
                ..0xA0 => Some(char::from(byte)),
                _ => decode(&[byte])?.chars().next(),
            };
            let text = if name.starts_with("LATIN") {
                bytes.iter().map(latin).collect()
            } else {
                decode(bytes)
            };
            match text {
                // The KOI8-U of encoding_rs has two Belarusian letters where RFC 2319 has
                // box-drawing characters.
                Some(text) if name == "KOI8U" => return text.replace('ў', "╝").replace('Ў', "╬"),
                Some(text) => return text,
                None => {}
            }
        }
        if !["UTF8", "SQL_ASCII"].contains(&name) && !bytes.is_ascii() {
            let spell = |&byte: &u8| match byte {
                ..0x80 => char::from(byte).to_string(),
                _ => format!("\\x{byte:02X}"),
            };
            return bytes.iter().map(spell).collect();
        }
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text.push_str(chunk.valid());
            chunk.invalid().iter().for_each(|byte| _ = write!(text, "\\x{byte:02X}"));
        }
        text
    }
}

/// Whether text in EUC_JIS_2004 uses only the characters that this encoding shares with EUC_JP.
fn is_in_jis_x_0208(mut bytes: &[u8]) -> bool {
    loop {
        bytes = match bytes {
            [] => return true,
            [..0x80, rest @ ..] | [0x8E | 0xA1..=0xA8 | 0xB0..=0xF4, _, rest @ ..] => rest,
            _ => return false,
        };
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
