//! Parses the extended headers of the POSIX `pax` format.

/// The keys and values of a pax header. The parser of the `tar` crate is not used, because it ends
/// a record at a newline, which the value of an extended attribute may contain.
pub(super) struct Pax<'a>(pub Vec<(&'a [u8], &'a [u8])>);

impl<'a> Pax<'a> {
    /// Parses records of the form `length key=value\n`, where the length covers the whole record.
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let mut records = Vec::new();
        while bytes.first().is_some_and(|&byte| byte != 0) {
            let space = bytes.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = bytes.split_at_checked(number(&bytes[..space])? as usize)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|&byte| byte == b'=')?;
            records.push((&pair[..equals], &pair[equals + 1..]));
            bytes = rest;
        }
        Some(Self(records))
    }

    pub fn get(&self, key: &str) -> Option<&'a [u8]> {
        self.0.iter().rfind(|(it, _)| *it == key.as_bytes()).map(|(_, value)| *value)
    }
}

pub(super) fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}
