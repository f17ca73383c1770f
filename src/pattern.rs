//! Patterns of names, as psql's `\d` takes them.

use std::fmt;
use std::str::FromStr;

use datadir::Entry;
use regex_lite::Regex;

/// `[[database.]schema.]name`.
///
/// Outside double quotes, letters are folded to lower case, `*` stands for any text and `?` for any
/// character, and `[0-9]`, `(a|b)` and `+` work as in a regular expression.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    /// The name first.
    parts: Vec<Part>,
}

#[derive(Clone, Debug)]
enum Part {
    Exactly(String),
    /// `name*`, which is too common to be left to a regular expression.
    Beginning(String),
    /// A match starts with `prefix` and contains `infix`, which is much quicker to check.
    Like {
        prefix: String,
        infix: String,
        regex: Regex,
    },
}

/// Why a text is no [`Pattern`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PatternError {
    /// It has more than three parts, or an empty one.
    #[error("expected [[database.]schema.]name; a name with dots in it needs double quotes")]
    Parts,
    /// It has an odd number of double quotes.
    #[error("a double quote is not closed")]
    Quote,
    /// Its brackets or repeats are wrong, as described.
    #[error("{0}; a name with such signs in it needs double quotes")]
    Syntax(String),
}

/// One part, both as plain text and as a regular expression.
#[derive(Default)]
struct Spelling {
    plain: String,
    expression: String,
    wildcards: usize,
}

impl Spelling {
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

    /// A text that every match starts with, and one that every match contains. Both may be empty.
    fn required_texts(&self) -> (String, String) {
        // An alternative can be anything, and `{0}` drops what comes before it.
        if self.expression.contains(['|', '{']) {
            return Default::default();
        }
        // Letters in brackets or after a backslash do not stand for themselves.
        let plain = self.expression.split(['[', '\\']).next().unwrap_or_default();
        let mut words = plain.split(|it: char| !it.is_alphanumeric() && it != '_');
        let prefix = words.next().unwrap_or_default();
        (prefix.into(), words.max_by_key(|word| word.len()).unwrap_or_default().into())
    }

    fn finish(mut self) -> Result<Part, PatternError> {
        if self.wildcards == 1 && self.expression.ends_with(".*") {
            self.plain.pop();
            Ok(Part::Beginning(self.plain))
        } else if self.wildcards > 0 {
            let (prefix, infix) = self.required_texts();
            let regex = Regex::new(&format!("(?s)^(?:{})$", self.expression));
            regex
                .map(|regex| Part::Like { prefix, infix, regex })
                .map_err(|error| PatternError::Syntax(error.to_string()))
        } else if self.plain.is_empty() {
            Err(PatternError::Parts)
        } else {
            Ok(Part::Exactly(self.plain))
        }
    }
}

impl FromStr for Pattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let (mut parts, mut part, mut is_quoted) = (Vec::new(), Spelling::default(), false);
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

impl Part {
    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Exactly(exact) => exact == name,
            Self::Beginning(start) => start.is_empty() || name.starts_with(start),
            Self::Like { prefix, infix, regex } => {
                name.starts_with(prefix) && name.contains(infix) && regex.is_match(name)
            }
        }
    }
}

impl Pattern {
    /// As a pattern of databases.
    pub(crate) fn is_database(&self, name: &str) -> bool {
        self.parts.len() == 1 && self.parts[0].matches(name)
    }

    pub(crate) fn names_a_database(&self) -> bool {
        self.parts.len() == 3
    }

    pub(crate) fn reaches(&self, database: &str) -> bool {
        self.parts.get(2).is_none_or(|part| part.matches(database))
    }

    /// Whether its schema and name are the entry's.
    pub(crate) fn matches(&self, entry: &Entry) -> bool {
        self.parts[0].matches(&entry.name)
            && self.parts.get(1).is_none_or(|it| it.matches(&entry.schema))
    }

    /// The text that the name of every match starts with. It may be empty.
    pub(crate) fn name_prefix(&self) -> &str {
        let (Part::Exactly(text) | Part::Beginning(text) | Part::Like { prefix: text, .. }) =
            &self.parts[0];
        text
    }

    pub(crate) fn has_exact_name(&self) -> bool {
        matches!(self.parts[0], Part::Exactly(_))
    }

    /// From 0 to 1: how like this name its own is, in whatever case.
    pub(crate) fn likeness(&self, name: &str) -> f64 {
        let own = match &self.parts[0] {
            Part::Exactly(text) | Part::Beginning(text) => text,
            Part::Like { .. } => self.text.rsplit('.').next().unwrap_or_default(),
        };
        // It would take long to find that no name of 63 bytes is like so long a text.
        if own.len() > 1024 {
            return 0.0;
        }
        strsim::normalized_damerau_levenshtein(&own.to_lowercase(), &name.to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_folding_and_quoting_are_psqls() {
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
            assert!(pattern.is_database(yes) && !pattern.is_database(no), "{pattern}");
        }
        for bad in ["", "a.b.c.d", "a..b", "\"a", "a(", "a."] {
            assert!(bad.parse::<Pattern>().is_err(), "{bad}");
        }
    }
}
