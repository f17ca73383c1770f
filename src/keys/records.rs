//! Splitting a list of keys into lines and fields.

use std::borrow::Cow;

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
pub(super) type KeyFields<'a> = [Option<Cow<'a, str>>];

/// A line number, and what is wrong with that line.
pub(super) type BadLine = (usize, String);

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
pub(super) const UNCLOSED_QUOTE: &str = "a quote is not closed at the end of its value";
const NULL: &str = "\\N";

#[derive(Clone, Copy)]
pub(super) struct Dialect {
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

pub(super) fn line_number(text: &str, offset: usize) -> usize {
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
