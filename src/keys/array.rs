//! Splits the text of an array, as `array_out` writes it, into its elements.

use std::iter::Peekable;
use std::str::Chars;

/// `MAXDIM`.
const MAX_DIMENSIONS: usize = 6;

/// The elements of an array, in which `None` is NULL.
#[derive(Default)]
pub(super) struct ArrayText {
    /// The length of each dimension, and then the lower bound of each.
    pub shape: Vec<i32>,
    pub elements: Vec<Option<String>>,
}

impl ArrayText {
    /// Parses text such as `{{1,2},{NULL,"4"}}` or `[0:1]={a,b}`.
    pub fn parse(text: &str) -> Option<Self> {
        let (bounds, body) = text.split_at(text.find('{')?);
        let (mut array, mut characters) = (Self::default(), body.trim_end().chars().peekable());
        let lengths = array.list(&mut characters, 1).filter(|_| characters.next().is_none())?;
        let lower_bounds = match bounds.trim() {
            "" => vec![1; lengths.len()],
            bounds => {
                let ranges =
                    bounds.strip_suffix('=')?.trim_end().strip_prefix('[')?.strip_suffix(']')?;
                let lower = |(range, &length): (&str, &i32)| {
                    let (low, high) = range.split_once(':')?;
                    let (low, high) = (low.parse::<i32>().ok()?, high.parse().ok()?);
                    (low.checked_add(length - 1) == Some(high)).then_some(low)
                };
                (ranges.split("][").count() == lengths.len()).then_some(())?;
                ranges.split("][").zip(&lengths).map(lower).collect::<Option<_>>()?
            }
        };
        // An empty array has no dimensions.
        array.shape =
            if array.elements.is_empty() { Vec::new() } else { [lengths, lower_bounds].concat() };
        Some(array)
    }

    /// Reads a list in braces, and returns the lengths of its dimensions.
    fn list(&mut self, text: &mut Peekable<Chars<'_>>, depth: usize) -> Option<Vec<i32>> {
        text.next_if(|&it| it == '{' && depth <= MAX_DIMENSIONS)?;
        let (mut count, mut inner) = (0, None);
        loop {
            skip_spaces(text);
            let own = match text.peek()? {
                '}' if count == 0 => return text.next().map(|_| vec![0]),
                '{' => self.list(text, depth + 1)?,
                _ => self.element(text).map(|()| Vec::new())?,
            };
            (*inner.get_or_insert_with(|| own.clone()) == own).then_some(())?;
            count += 1;
            skip_spaces(text);
            match text.next()? {
                ',' => {}
                '}' => return Some([vec![count], own].concat()),
                _ => return None,
            }
        }
    }

    fn element(&mut self, text: &mut Peekable<Chars<'_>>) -> Option<()> {
        let (is_quoted, mut value) = (text.next_if_eq(&'"').is_some(), String::new());
        while let Some(next) = text.next_if(|&it| it != '"' && (is_quoted || !",{}\\".contains(it)))
        {
            value.push(if next == '\\' { text.next()? } else { next });
        }
        self.elements.push(match value.trim_ascii_end() {
            _ if is_quoted => text.next_if_eq(&'"').map(|_| Some(value))?,
            "" => return None,
            bare => (!bare.eq_ignore_ascii_case("null")).then(|| bare.to_owned()),
        });
        Some(())
    }
}

fn skip_spaces(text: &mut Peekable<Chars<'_>>) {
    while text.next_if(char::is_ascii_whitespace).is_some() {}
}
