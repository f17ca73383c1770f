//! Keys as people and programs write them.

mod literal;
mod records;

use btree_stats::Key;
use datadir::Encoding;
use pagefile::{IndexDescriptor, KeyOrder, KeyType};

pub use self::records::KeyFormat;
use self::records::{BadLine, Dialect, Fields};
use crate::{Error, Warning, WarningKind};

/// Keys to look up, one a line, not yet parsed: only the index can tell their types.
///
/// A header, blank lines, any line endings and a byte order mark are all fine. The text is UTF-8,
/// or UTF-16 with such a mark.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct KeyList<'a> {
    name: &'a str,
    bytes: &'a [u8],
    format: KeyFormat,
}

impl<'a> KeyList<'a> {
    /// Messages call it by `name`.
    pub fn new(name: &'a str, bytes: &'a [u8]) -> Self {
        Self { name, bytes, format: KeyFormat::Auto }
    }

    /// For the rare text that [`KeyFormat::Auto`] takes for the wrong format.
    pub fn format(self, format: KeyFormat) -> Self {
        Self { format, ..self }
    }
}

/// Makes keys for one index.
pub(crate) struct KeyParser<'a> {
    index: &'a IndexDescriptor,
    encoding: Encoding,
    /// What was assumed.
    pub warnings: Vec<Warning>,
}

impl<'a> KeyParser<'a> {
    pub fn new(index: &'a IndexDescriptor, encoding: Encoding) -> Self {
        Self { index, encoding, warnings: Vec::new() }
    }

    fn warn(&mut self, kind: WarningKind, message: String) {
        self.warnings.push(Warning { kind, message });
    }

    /// One end of a range, which messages call by `name`. With one key column it is all the value.
    pub fn bound(&mut self, name: &str, text: &str) -> Result<Key, Error> {
        let (mut keys, is_one_value) =
            (Vec::new(), self.index.keys.len() == 1 || text.trim().is_empty());
        let are_text = self.are_text();
        let mut add = |fields: &Fields<'_>| self.key(fields).map(|key| keys.push(key));
        let added = if is_one_value {
            add(&[Some(text.into())])
        } else {
            let dialect = Dialect::of(text, KeyFormat::Csv, false);
            dialect.for_each(text, &are_text, add).map_err(|(_, why)| why)
        };
        let one = added.and_then(|()| <[_; 1]>::try_from(keys).or(Err("expected one key".into())));
        let has_text = are_text.contains(&true);
        if has_text
            && (text.starts_with('\'')
                || text.ends_with('\'')
                || (!is_one_value && text.contains(", ")))
        {
            self.warn(
                WarningKind::KeySyntax,
                format!("{name}: spaces and single quotes count as part of a text"),
            );
        }
        one.map(|[key]| key).map_err(|why| Error::BadKey {
            place: name.to_owned(),
            why,
            has_unclosed_quote: false,
        })
    }

    pub fn list(&mut self, list: &KeyList<'_>) -> Result<Vec<Key>, Error> {
        let name = list.name;
        let keys = self.lines(list).map_err(|(line, why)| Error::BadKey {
            place: format!("{name}: line {line}"),
            has_unclosed_quote: why == records::UNCLOSED_QUOTE,
            why,
        })?;
        if keys.is_empty() {
            return Err(Error::BadKey {
                place: name.to_owned(),
                why: "there are no keys".into(),
                has_unclosed_quote: false,
            });
        }
        Ok(keys)
    }

    fn lines(
        &mut self,
        &KeyList { name, bytes, format }: &KeyList<'_>,
    ) -> Result<Vec<Key>, BadLine> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if let Some(at) = text.find(char::REPLACEMENT_CHARACTER).filter(|_| is_malformed) {
            let why = "this is not UTF-8; save the file in that encoding";
            return Err((records::line_number(&text, at), why.into()));
        }
        let are_text = self.are_text();
        let dialect = Dialect::of(&text, format, are_text == [true]);
        let has_text = are_text.contains(&true);
        let has_guessed = format == KeyFormat::Auto && dialect.has_escapes;
        if has_text && has_guessed && text.replace("\\N", "").contains('\\') {
            let message =
                format!("{name}: backslashes are taken for the escapes of COPY's text format");
            self.warn(WarningKind::KeyBackslashes, message);
        }
        if has_text
            && format == KeyFormat::Auto
            && dialect.has_quotes
            && dialect.delimiter == b'\t'
            && text.contains('"')
        {
            self.warn(WarningKind::KeyQuotes, format!("{name}: quotes are taken for CSV's"));
        }
        if dialect.delimiter == b'\0'
            && text.lines().all(|it| it.is_empty() || it.contains([',', '\t']))
        {
            self.warn(WarningKind::KeySyntax, format!(
                "{name}: the index has one column, so each whole line is a key, commas and tabs included"
            ));
        }
        let (mut keys, mut is_first) = (Vec::new(), true);
        dialect.for_each(&text, &are_text, |fields| {
            // Some programs write an empty row as `""`, which only a text can be.
            if !has_text && fields.iter().all(|field| field.as_deref() == Some("")) {
                return Ok(());
            }
            if !(std::mem::take(&mut is_first) && self.is_header(name, fields)?) {
                keys.push(self.key(fields)?);
            }
            Ok(())
        })?;
        Ok(keys)
    }

    fn are_text(&self) -> Vec<bool> {
        (0..self.index.keys.len()).map(|column| self.is_text(column)).collect()
    }

    /// Whether its values may have any character.
    fn is_text(&self, column: usize) -> bool {
        use KeyType::{PaddedText, Text};
        matches!(
            self.index.keys[column].order,
            KeyOrder::Known(Text | PaddedText) | KeyOrder::Foreign(_)
        )
    }

    /// A header has the columns' names, or other words that are no key.
    fn is_header(&mut self, list: &str, fields: &Fields<'_>) -> Result<bool, String> {
        let words: Vec<_> = fields.iter().flatten().map(|word| word.trim()).collect();
        let names = self.index.columns.iter().take(self.index.keys.len()).map(|it| &*it.name);
        let column = |word: &&str| names.clone().position(|name| name.eq_ignore_ascii_case(word));
        let is_word = |word: &&str| {
            word.starts_with(|it: char| it.is_alphabetic() || "_?".contains(it))
                && !word.contains('-')
        };
        match words.iter().map(column).collect::<Option<Vec<_>>>() {
            _ if words.is_empty() => Ok(false),
            Some(columns) if columns.iter().copied().eq(0..words.len()) => Ok(true),
            Some(_) => {
                Err(format!("the index's order is {}", names.collect::<Vec<_>>().join(", ")))
            }
            None if words.iter().all(is_word) && self.key(fields).is_err() => {
                let line = words.join(", ");
                self.warn(
                    WarningKind::KeySyntax,
                    format!("{list}: the first line, {line:?}, is taken for a header"),
                );
                Ok(true)
            }
            None => Ok(false),
        }
    }

    fn key(&mut self, mut fields: &Fields<'_>) -> Result<Key, String> {
        let columns = self.index.keys.len().min(self.index.columns.len());
        // A spreadsheet pads its rows.
        while let [before @ .., last] = fields
            && before.len() >= columns
            && last.as_deref().is_none_or(str::is_empty)
        {
            fields = before;
        }
        if fields.len() > columns {
            let (given, plural) = (fields.len(), if columns == 1 { "" } else { "s" });
            return Err(format!("{given} values, but the index has {columns} key column{plural}"));
        }
        fields.iter().enumerate().try_fold(Key::new(), |key, (column, field)| {
            Ok(match field {
                Some(text) if !text.is_empty() || self.is_text(column) => {
                    key.value(self.value(column, text)?)
                }
                _ => key.null(),
            })
        })
    }

    fn value(&mut self, column: usize, text: &str) -> Result<Vec<u8>, String> {
        const ZONELESS: &str = "times without an offset such as +01 are taken to be in UTC";
        // The search refuses any other column, and says why.
        let KeyOrder::Known(key_type) = self.index.keys[column].order else {
            return Ok(text.into());
        };
        if literal::lacks_zone(key_type, text)
            && !self.warnings.iter().any(|it| it.message == ZONELESS)
        {
            self.warn(WarningKind::KeySyntax, ZONELESS.to_owned());
        }
        literal::parse(key_type, text, self.encoding).map_err(|expected| {
            let name = &self.index.columns[column].name;
            format!("column \"{name}\" needs {expected}, not \"{text:.100}\"")
        })
    }
}
