//! Parsing lists of keys and bounds, in the forms that people and programs write.

mod array;
mod literal;
mod times;

use std::borrow::Cow;

use btree_stats::Key;
use datadir::Encoding;
use pagefile::{IndexDescriptor, KeyOrder, KeyType};

use crate::{Error, Warning, WarningKind};

/// The text of a list of keys, with one key per line. It is parsed later, when the column types of
/// the index are known.
///
/// The text can have a header, blank lines, any line endings and a byte order mark. It must be
/// UTF-8, or UTF-16 with a byte order mark.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct KeyList<'a> {
    pub(crate) name: &'a str,
    bytes: &'a [u8],
    format: KeyFormat,
}

impl<'a> KeyList<'a> {
    /// Returns a list with these contents. Messages refer to it by `name`.
    pub fn new(name: &'a str, bytes: &'a [u8]) -> Self {
        Self { name, bytes, format: KeyFormat::Auto }
    }

    /// Sets the format. This is only needed in the rare case that [`KeyFormat::Auto`] chooses
    /// wrongly.
    pub fn format(self, format: KeyFormat) -> Self {
        Self { format, ..self }
    }
}

/// Column names after at most this many lines are probably a header under a title, and not a key.
const MAX_TITLE_LINES: usize = 10;

/// Something in a text value that is valid, but that the program that wrote it has probably added.
struct Artifact {
    is_in: fn(&str) -> bool,
    explanation: &'static str,
}

/// They are only used to explain why few keys were found. The keys are never changed.
const ARTIFACTS: [Artifact; 4] = [
    Artifact {
        is_in: |value| value.contains('|'),
        explanation: "many keys contain a |, which psql prints between columns but which does not \
                      separate columns here; export the keys with psql --csv or \\copy",
    },
    Artifact {
        is_in: |value| value.starts_with(char::is_whitespace),
        explanation: "many values start with a space, which counts as part of the key; psql adds \
                      one in its aligned format, so export the keys with psql --csv or \\copy",
    },
    Artifact {
        is_in: |value| value.ends_with(char::is_whitespace),
        explanation: "many values end with a space, which counts as part of the key",
    },
    Artifact {
        is_in: |value| value.starts_with('\'') && value.ends_with('\''),
        explanation: "many values are in single quotes, which count as part of the key",
    },
];

/// Converts text to keys for one index.
pub(crate) struct KeyParser<'a> {
    index: &'a IndexDescriptor,
    encoding: Encoding,
    /// The assumptions that were made about how the keys are written.
    pub warnings: Vec<Warning>,
    /// For each of [`ARTIFACTS`], the number of text values that have it.
    artifact_counts: [u64; ARTIFACTS.len()],
    /// The number of text values that start or end with white space.
    spaced_values: u64,
}

impl<'a> KeyParser<'a> {
    pub fn new(index: &'a IndexDescriptor, encoding: Encoding) -> Self {
        let artifact_counts = Default::default();
        Self { index, encoding, warnings: Vec::new(), artifact_counts, spaced_values: 0 }
    }

    /// Returns a warning if fewer than half of the `total` keys of a list were found, or if spaces
    /// may be why some were not. Keys that were misread tend to land on the same leaf, which gives
    /// a hit ratio that is far too high.
    pub fn explain_missing(&self, list: &str, total: usize, found: u64) -> Option<Warning> {
        let (missing, spaced) = (total as u64 - found, self.spaced_values);
        if missing <= found {
            let message = format!(
                "{list}: spaces at the start or end of a value count as part of the key, and the \
                 list has such spaces in {spaced} of its values"
            );
            return (missing > 0 && spaced > 0)
                .then(|| Warning::new(WarningKind::KeySyntax, message));
        }
        let mut counted = ARTIFACTS.iter().zip(self.artifact_counts);
        let cause = counted
            .find(|(_, count)| 2 * count >= missing)
            .map_or("check that the keys are values of this index's columns", |(artifact, _)| {
                artifact.explanation
            });
        let message = format!(
            "{list}: the index has {found} of the {total} keys, so the hit ratios may be \
             misleading; {cause}"
        );
        Some(Warning::new(WarningKind::FewKeysFound, message))
    }

    /// Records an assumption that no option can change.
    fn assume(&mut self, message: String) {
        self.warn(WarningKind::KeySyntax, message);
    }

    fn warn(&mut self, kind: WarningKind, message: String) {
        self.warnings.push(Warning::new(kind, message));
    }

    /// Parses one end of a range. Messages refer to it by `name`. If the index has one key column,
    /// the whole text is the value.
    pub fn bound(&mut self, name: &str, text: &str) -> Result<Key, Error> {
        let (mut keys, is_one_value) =
            (Vec::new(), self.index.keys.len() == 1 || text.trim().is_empty());
        let are_text = self.are_text();
        let mut add = |fields: &KeyFields<'_>| self.key(fields).map(|key| keys.push(key));
        let added = if is_one_value {
            add(&[Some(text.into())])
        } else {
            let dialect = Dialect::of(text, KeyFormat::Csv, false);
            dialect.for_each(text, &are_text, add).map_err(|(_, why)| why)
        };
        let one = added.and_then(|()| <[_; 1]>::try_from(keys).or(Err("expected one key".into())));
        let has_quote = text.starts_with('\'') || text.ends_with('\'');
        if are_text.contains(&true) && (has_quote || !is_one_value && text.contains(", ")) {
            self.assume(format!("{name}: spaces and single quotes count as part of a text value"));
        }
        let place = name.to_owned();
        one.map(|[key]| key).map_err(|why| Error::BadKey { place, why, has_unclosed_quote: false })
    }

    pub fn list(&mut self, list: &KeyList<'_>) -> Result<Vec<Key>, Error> {
        let bad_key =
            |place, why| Error::BadKey { place, has_unclosed_quote: why == UNCLOSED_QUOTE, why };
        match self.lines(list) {
            Err((line, why)) => Err(bad_key(format!("{}: line {line}", list.name), why)),
            Ok(keys) if keys.is_empty() => {
                Err(bad_key(list.name.into(), "there are no keys".into()))
            }
            Ok(keys) => Ok(keys),
        }
    }

    fn lines(
        &mut self,
        &KeyList { name, bytes, format }: &KeyList<'_>,
    ) -> Result<Vec<Key>, BadLine> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if let Some(at) = text.find(char::REPLACEMENT_CHARACTER).filter(|_| is_malformed) {
            let why = "this is not UTF-8; save the file in that encoding";
            return Err((line_number(&text, at), why.into()));
        }
        let are_text = self.are_text();
        let dialect = Dialect::of(&text, format, are_text == [true]);
        let has_text = are_text.contains(&true);
        let is_guess = has_text && format == KeyFormat::Auto;
        if is_guess && dialect.has_escapes && text.replace("\\N", "").contains('\\') {
            let message =
                format!("{name}: backslashes are read as the escapes of COPY's text format");
            self.warn(WarningKind::KeyBackslashes, message);
        }
        if is_guess && dialect.has_quotes && dialect.delimiter == b'\t' && text.contains('"') {
            let message = format!("{name}: double quotes are read as CSV quoting");
            self.warn(WarningKind::KeyQuotes, message);
        }
        if dialect.delimiter == b'\0'
            && text.lines().all(|it| it.is_empty() || it.contains([',', '\t']))
        {
            self.assume(format!(
                "{name}: the index has one column, so each whole line is a key, commas and tabs \
                 included"
            ));
        }
        let (mut keys, mut is_first) = (Vec::new(), true);
        dialect.for_each(&text, &are_text, |fields| {
            // Some programs write an empty row as `""`. That can only be a key if a column is text.
            if !has_text && fields.iter().all(|field| field.as_deref() == Some("")) {
                return Ok(());
            }
            if (1..=MAX_TITLE_LINES).contains(&keys.len()) && self.has_column_names(fields) {
                let message = format!(
                    "{name}: the column names are not on the first line, so they and the lines \
                     above them are read as keys"
                );
                self.assume(message);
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

    /// Returns whether the values of this column can contain any character.
    fn is_text(&self, column: usize) -> bool {
        match self.index.keys[column].order {
            KeyOrder::Known(key_type) => {
                matches!(key_type, KeyType::Text | KeyType::PaddedText | KeyType::Char)
            }
            _ => true,
        }
    }

    fn has_column_names(&self, fields: &KeyFields<'_>) -> bool {
        let mut pairs = fields.iter().zip(&self.index.columns);
        pairs.all(|(field, column)| {
            field.as_deref().is_some_and(|it| it.eq_ignore_ascii_case(&column.name))
        })
    }

    /// Returns whether the first line is a header. A header has the names of the columns, or other
    /// words that are not a valid key.
    fn is_header(&mut self, list: &str, fields: &KeyFields<'_>) -> Result<bool, String> {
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
            Some(_) => Err(format!(
                "the columns must be in the order of the index: {}",
                names.collect::<Vec<_>>().join(", ")
            )),
            None if words.iter().all(is_word) && self.key(fields).is_err() => {
                let line = words.join(", ");
                self.assume(format!("{list}: the first line, {line:?}, is skipped as a header"));
                Ok(true)
            }
            None => Ok(false),
        }
    }

    fn key(&mut self, mut fields: &KeyFields<'_>) -> Result<Key, String> {
        let columns = self.index.keys.len().min(self.index.columns.len());
        // A spreadsheet pads its rows with empty cells.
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
        const ASSUMED_UTC: &str = "times without an offset such as +01 are assumed to be in UTC";
        let order = &self.index.keys[column].order;
        let key_type = literal::key_type(order);
        let parts = match order {
            KeyOrder::Array(..) => array::ArrayText::parse(text).unwrap_or_default().elements,
            _ => Vec::new(),
        };
        let mut parts =
            parts.iter().flatten().map(String::as_str).chain((!text.contains('{')).then_some(text));
        if key_type.is_some_and(|it| parts.any(|part| times::lacks_zone(it, part)))
            && !self.warnings.iter().any(|it| it.message == ASSUMED_UTC)
        {
            self.assume(ASSUMED_UTC.to_owned());
        }
        if self.is_text(column) {
            // The server pads a `char(n)` with spaces when it prints it, but a search ignores them.
            let text = if key_type == Some(KeyType::PaddedText) {
                text.trim_end_matches(' ')
            } else {
                text
            };
            self.spaced_values += u64::from(text.trim() != text);
            for (artifact, count) in ARTIFACTS.iter().zip(&mut self.artifact_counts) {
                *count += u64::from((artifact.is_in)(text));
            }
        }
        literal::parse(order, text, self.encoding).map_err(|expected| {
            let name = &self.index.columns[column].name;
            let hint =
                if text.contains('|') { "; separate columns with commas, not |" } else { "" };
            format!("column \"{name}\" needs {expected}, not \"{text:.100}\"{hint}")
        })
    }
}

/// The format of a [`KeyList`](crate::KeyList).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyFormat {
    /// CSV, separated by the tabs, commas or semicolons that the first line has. If every backslash
    /// is a valid escape of `COPY`'s text format, the backslashes are read as escapes.
    #[default]
    Auto,
    /// CSV as for `Auto`, but a backslash is always an ordinary character.
    Csv,
    /// The text format of `COPY`: tabs between columns, backslash escapes, and no quoting.
    Text,
}

/// The fields of one line. `None` is NULL.
type KeyFields<'a> = [Option<Cow<'a, str>>];

/// A line number, and what is wrong with that line.
type BadLine = (usize, String);

/// The escapes that `COPY` writes (`CopyAttributeOutText`), each with the character that it stands
/// for.
const ESCAPES: [(char, char); 7] = [
    ('\\', '\\'),
    ('t', '\t'),
    ('n', '\n'),
    ('r', '\r'),
    ('b', '\x08'),
    ('f', '\x0C'),
    ('v', '\x0B'),
];
const UNCLOSED_QUOTE: &str = "a quote is not closed at the end of its value";
const NULL: &str = "\\N";

#[derive(Clone, Copy)]
struct Dialect {
    pub delimiter: u8,
    pub has_quotes: bool,
    pub has_escapes: bool,
}

impl Dialect {
    /// Determines how `text` is written. If the key is a single text column (`is_one_text`), commas
    /// are part of the value, and the delimiter is a zero byte, which no value can contain.
    pub fn of(text: &str, format: KeyFormat, is_one_text: bool) -> Self {
        // Only `COPY`'s text format writes NULL as `\N`, and it treats quotes as ordinary
        // characters.
        let is_from_copy = || text.lines().any(|line| line.split('\t').any(|field| field == NULL));
        let has_commas = || !is_one_text && !text.contains('\t') && text.contains([',', ';']);
        let is_text = format == KeyFormat::Auto && is_from_copy() && !has_commas();
        let format = if is_text { KeyFormat::Text } else { format };
        let first_line = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
        let unquoted: String = first_line.split('"').step_by(2).collect();
        let delimiter = match format {
            KeyFormat::Text => b'\t',
            _ if is_one_text => b'\0',
            _ => {
                b"\t,;".iter().copied().find(|it| unquoted.as_bytes().contains(it)).unwrap_or(b',')
            }
        };
        let has_escapes = match format {
            KeyFormat::Auto => unescape(&text.replace(NULL, "\\n")).is_some(),
            KeyFormat::Csv => false,
            KeyFormat::Text => true,
        };
        Self { delimiter, has_quotes: format != KeyFormat::Text, has_escapes }
    }

    /// Calls `visit` for each line that is not blank. In the columns that `are_text`, a field of
    /// only spaces counts as a value.
    pub fn for_each(
        self,
        text: &str,
        are_text: &[bool],
        mut visit: impl FnMut(&KeyFields<'_>) -> Result<(), String>,
    ) -> Result<(), BadLine> {
        let mut builder = csv::ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(self.delimiter);
        let mut reader = builder.quoting(self.has_quotes).from_reader(text.as_bytes());
        let mut record = csv::StringRecord::new();
        loop {
            let rest = text.get(reader.position().byte() as usize..).unwrap_or_default();
            let raw = rest.trim_start_matches(['\r', '\n']);
            let at_line = |why| (line_number(text, text.len() - raw.len()), why);
            if !reader.read_record(&mut record).map_err(|error| at_line(error.to_string()))? {
                return Ok(());
            }
            // A spreadsheet writes an empty row as a line of only delimiters.
            let is_empty = |(column, field): (usize, &str)| match are_text.get(column) {
                Some(true) => field.is_empty(),
                _ => field.trim().is_empty(),
            };
            let is_blank = !raw.starts_with('"') && record.iter().enumerate().all(is_empty);
            if !is_blank {
                self.fields(&record, raw).and_then(|fields| visit(&fields)).map_err(at_line)?;
            }
        }
    }

    /// Compares the parsed `record` with its `raw` text, because the CSV parser leaves two things
    /// open. It does not say which fields were quoted, which distinguishes an empty text from NULL.
    /// It also accepts an unclosed quote, which can swallow the rest of the file.
    fn fields<'r>(
        self,
        record: &'r csv::StringRecord,
        mut raw: &str,
    ) -> Result<Vec<Option<Cow<'r, str>>>, String> {
        let field = |field: &'r str| {
            let is_quoted = self.has_quotes && raw.starts_with('"');
            let size = field.len() + if is_quoted { field.matches('"').count() + 2 } else { 0 };
            if is_quoted && !raw.get(..size).is_some_and(|raw| raw.ends_with('"')) {
                return Err(UNCLOSED_QUOTE.to_owned());
            }
            raw = raw.get(size + 1..).unwrap_or_default();
            Ok(match field {
                _ if is_quoted => Some(field.into()),
                "" if self.delimiter != b'\t' => None,
                NULL if self.has_escapes => None,
                _ if self.has_escapes => {
                    Some(unescape(field).ok_or("the line has an unknown backslash escape")?)
                }
                _ => Some(field.into()),
            })
        };
        record.iter().map(field).collect()
    }
}

fn line_number(text: &str, offset: usize) -> usize {
    let ending = if text.contains('\n') { '\n' } else { '\r' };
    1 + text[..offset].matches(ending).count()
}

/// Returns `None` if the field has an escape that `COPY` never writes.
fn unescape(field: &str) -> Option<Cow<'_, str>> {
    if !field.contains('\\') {
        return Some(field.into());
    }
    let (mut characters, mut plain) = (field.chars(), String::with_capacity(field.len()));
    while let Some(mut character) = characters.next() {
        if character == '\\' {
            let letter = characters.next()?;
            character = ESCAPES.iter().find(|(known, _)| *known == letter)?.1;
        }
        plain.push(character);
    }
    Some(plain.into())
}
