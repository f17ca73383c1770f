//! Name patterns, with the rules of psql's `\d` (`patternToSQLRegex`).

use std::fmt;
use std::str::FromStr;

use datadir::Entry;
use regex_lite::Regex;

/// A pattern for relation names: `[[database.]schema.]name`.
///
/// Outside double quotes, letters are folded to lower case, `*` matches any text and `?` matches
/// any character. `[0-9]`, `(a|b)` and `+` work as in a regular expression.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    /// The parts in reverse order: name, schema, database.
    parts: Vec<NamePart>,
}

#[derive(Clone, Debug)]
enum NamePart {
    Exactly(String),
    /// A pattern such as `name*`. It is common, and much faster to match than a regular expression.
    Prefix(String),
    /// Every match starts with `prefix` and contains `infix`. Checking those first is much faster
    /// than running `regex`.
    Like {
        prefix: String,
        infix: String,
        regex: Regex,
    },
}

/// The reason why a text is not a valid [`Pattern`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PatternError {
    /// The pattern has more than three parts, or an empty part.
    #[error("expected [[database.]schema.]name; a name with dots in it needs double quotes")]
    Parts,
    /// The pattern has an odd number of double quotes.
    #[error("a double quote is not closed")]
    Quote,
    /// The pattern is not a valid regular expression, for the given reason.
    #[error("{0}; a name with such characters in it needs double quotes")]
    Syntax(String),
}

/// Collects the characters of one part, both as plain text and as a regular expression.
#[derive(Default)]
struct PartBuilder {
    plain: String,
    expression: String,
    wildcards: usize,
}

impl PartBuilder {
    fn push_literal(&mut self, character: char) {
        self.plain.push(character);
        self.expression.push_str(&regex_lite::escape(character.encode_utf8(&mut [0; 4])));
    }

    fn push_unquoted(&mut self, character: char) {
        self.wildcards += usize::from("*?[]()|+{}\\^".contains(character));
        match character {
            '*' => self.expression.push_str(".*"),
            '?' => self.expression.push('.'),
            '$' => self.expression.push_str("\\$"),
            _ => self.expression.push(character.to_ascii_lowercase()),
        }
        self.plain.push(character.to_ascii_lowercase());
    }

    /// Returns a text that every match starts with, and a text that every match contains. Both can
    /// be empty.
    fn required_texts(&self) -> (String, String) {
        // With `|` a match need not contain any given text, and `{0}` removes what precedes it.
        if self.expression.contains(['|', '{']) {
            return Default::default();
        }
        // Letters in brackets or after a backslash are not literal text.
        let plain = self.expression.split(['[', '\\']).next().unwrap_or_default();
        let mut words = plain.split(|it: char| !it.is_alphanumeric() && it != '_');
        let prefix = words.next().unwrap_or_default();
        (prefix.into(), words.max_by_key(|word| word.len()).unwrap_or_default().into())
    }

    fn finish(mut self) -> Result<NamePart, PatternError> {
        if self.wildcards == 1 && self.expression.ends_with(".*") {
            self.plain.pop();
            Ok(NamePart::Prefix(self.plain))
        } else if self.wildcards > 0 {
            let (prefix, infix) = self.required_texts();
            let regex = Regex::new(&format!("(?s)^(?:{})$", self.expression));
            regex
                .map(|regex| NamePart::Like { prefix, infix, regex })
                .map_err(|error| PatternError::Syntax(error.to_string()))
        } else if self.plain.is_empty() {
            Err(PatternError::Parts)
        } else {
            Ok(NamePart::Exactly(self.plain))
        }
    }
}

impl FromStr for Pattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let (mut parts, mut part, mut is_quoted) = (Vec::new(), PartBuilder::default(), false);
        let mut characters = text.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '"' if is_quoted && characters.next_if_eq(&'"').is_some() => part.push_literal('"'),
                '"' => is_quoted = !is_quoted,
                _ if is_quoted => part.push_literal(character),
                '.' => parts.push(std::mem::take(&mut part).finish()?),
                _ => part.push_unquoted(character),
            }
        }
        if is_quoted {
            return Err(PatternError::Quote);
        }
        parts.push(part.finish()?);
        parts.reverse();
        if parts.len() > 3 {
            Err(PatternError::Parts)
        } else {
            Ok(Self { text: text.into(), parts })
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl NamePart {
    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Exactly(exact) => exact == name,
            Self::Prefix(start) => start.is_empty() || name.starts_with(start),
            Self::Like { prefix, infix, regex } => {
                name.starts_with(prefix) && name.contains(infix) && regex.is_match(name)
            }
        }
    }
}

impl Pattern {
    /// Returns whether this pattern, used as a pattern for databases, matches `name`.
    pub(crate) fn matches_database(&self, name: &str) -> bool {
        self.parts.len() == 1 && self.parts[0].matches(name)
    }

    pub(crate) fn names_a_database(&self) -> bool {
        self.parts.len() == 3
    }

    /// Returns whether the pattern can match relations in this database.
    pub(crate) fn can_match_in(&self, database: &str) -> bool {
        self.parts.get(2).is_none_or(|part| part.matches(database))
    }

    /// Returns whether the schema and the name match. The database is not checked.
    pub(crate) fn matches(&self, entry: &Entry) -> bool {
        self.parts[0].matches(&entry.name)
            && self.parts.get(1).is_none_or(|it| it.matches(&entry.schema))
    }

    /// Returns the text that the name of every match starts with. It can be empty.
    pub(crate) fn name_prefix(&self) -> &str {
        let (NamePart::Exactly(text)
        | NamePart::Prefix(text)
        | NamePart::Like { prefix: text, .. }) = &self.parts[0];
        text
    }

    pub(crate) fn has_exact_name(&self) -> bool {
        matches!(self.parts[0], NamePart::Exactly(_))
    }

    /// Returns how similar the pattern's name part is to `name`, from 0 to 1, ignoring letter case.
    pub(crate) fn similarity(&self, name: &str) -> f64 {
        let own = match &self.parts[0] {
            NamePart::Exactly(text) | NamePart::Prefix(text) => text,
            NamePart::Like { .. } => self.text.rsplit('.').next().unwrap_or_default(),
        };
        // Names have at most 63 bytes. A much longer text is not similar, and is slow to compare.
        const MAX_COMPARED_BYTES: usize = 1024;
        if own.len() > MAX_COMPARED_BYTES {
            return 0.0;
        }
        strsim::normalized_damerau_levenshtein(&own.to_lowercase(), &name.to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_case_folding_and_quoting_work_as_in_psql() {
        for (pattern, yes, no) in [
            ("Orders", "orders", "Orders"),
            ("\"Orders\"", "Orders", "orders"),
            ("ord*", "ord\ners", "words"),
            ("*s", "orders", "ordered"),
            ("a?\".*\"", "ab.*", "ab.c"),
            ("t?", "té", "t"),
            ("\"a.*\"\"\"", "a.*\"", "ab\""),
            ("\"A+\"B*", "A+bc", "AAbc"),
            ("t[0-9]+", "t42", "t"),
            ("a|b", "b", "ab"),
            ("ab{0}c", "ac", "abc"),
            ("ab)|(c", "c", "b"),
            ("*_[xyz]\\d", "a_y1", "a_yd"),
            ("*(old)+?", "goldolds", "gol"),
            ("ab+", "ab", "a"),
            ("a$*", "a$1", "a"),
        ] {
            let pattern: Pattern = pattern.parse().unwrap();
            assert!(pattern.matches_database(yes) && !pattern.matches_database(no), "{pattern}");
        }
        for bad in ["", "a.b.c.d", "a..b", "\"a", "a(", "a."] {
            assert!(bad.parse::<Pattern>().is_err(), "{bad}");
        }
    }
}
