//! Parses Barman's description of a backup.

use std::collections::HashMap;

use pagefile::Oid;

/// A `backup.info`, which has lines of `key=value` with Python literals as values.
#[derive(Debug, Default)]
pub(crate) struct BarmanInfo(HashMap<String, String>);

impl BarmanInfo {
    pub fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Self(pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !matches!(*value, "" | "None"))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether all files of the backup have been stored. Its WAL may still be on its way.
    pub fn is_finished(&self) -> bool {
        matches!(self.get("status"), Some("DONE" | "WAITING_FOR_WALS"))
    }

    /// Returns the OIDs of the tablespaces. In a value such as `[('fast', 16400, '/srv/fast')]`,
    /// they are the only numbers outside quotes.
    pub fn tablespaces(&self) -> Vec<Oid> {
        let mut characters = self.get("tablespaces").unwrap_or_default().chars();
        let (mut unquoted, mut quote) = (String::new(), None);
        while let Some(character) = characters.next() {
            match (quote, character) {
                (None, '\'' | '"') => quote = Some(character),
                (None, _) => unquoted.push(character),
                (Some(_), '\\') => drop(characters.next()),
                (Some(opening), _) if opening == character => quote = None,
                (Some(_), _) => {}
            }
        }
        unquoted.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_names_are_not_tablespaces() {
        let info = BarmanInfo::parse(
            r#"tablespaces=[('a, 1', 16400, "/it's/2"), ('b\', 3', 16401, '/c')]"#,
        );
        assert_eq!(info.tablespaces(), [16400, 16401]);
        assert!(BarmanInfo::parse("tablespaces=None").tablespaces().is_empty());
    }
}
