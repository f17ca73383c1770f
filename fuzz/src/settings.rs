//! The last bytes of an input, which supply the values that would otherwise come from the catalogs
//! or from the user.

use pagefile::{Column, IndexDescriptor, IndexKey, KeyOrder, KeyType, MajorVersion};

/// The number of bytes at the end of an input that are settings.
pub const SIZE: usize = 32;

/// Key types with their `attlen` and `attalign`. Only a damaged catalog could give the last few.
const TYPES: [(KeyType, i16, u8); 24] = [
    (KeyType::Int4, 4, b'i'),
    (KeyType::Int8, 8, b'd'),
    (KeyType::Text, -1, b'i'),
    (KeyType::Bool, 1, b'c'),
    (KeyType::Int2, 2, b's'),
    (KeyType::Oid, 4, b'i'),
    (KeyType::Float4, 4, b'i'),
    (KeyType::Float8, 8, b'd'),
    (KeyType::Date, 4, b'i'),
    (KeyType::Timestamp, 8, b'd'),
    (KeyType::TimestampTz, 8, b'd'),
    (KeyType::Uuid, 16, b'c'),
    (KeyType::Bytea, -1, b'i'),
    (KeyType::PaddedText, -1, b'i'),
    (KeyType::Numeric, -1, b'i'),
    (KeyType::TimeTz, 12, b'd'),
    (KeyType::Interval, 16, b'd'),
    (KeyType::Inet, -1, b'i'),
    (KeyType::Char, 1, b'c'),
    (KeyType::OidVector, -1, b'i'),
    (KeyType::Text, -2, b'c'),
    (KeyType::Int8, -1, b'd'),
    (KeyType::Float8, 3, b's'),
    (KeyType::Text, i16::MAX, b'd'),
];

/// The remaining bytes of the settings. Once they are used up, every further byte is zero.
pub struct Settings<'a>(&'a [u8]);

impl<'a> Settings<'a> {
    /// Splits an input into its main part and its settings.
    pub fn split(input: &'a [u8]) -> (&'a [u8], Self) {
        let (rest, settings) = input.split_at(input.len().saturating_sub(SIZE));
        (rest, Self(settings))
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    pub fn version(&mut self) -> MajorVersion {
        self.choose(&["18", "12", "14"]).parse().unwrap()
    }

    /// Returns an index of one to four columns, the last of which may be an `INCLUDE` column. If
    /// the settings are all zeros, the index has one `integer` column.
    pub fn index(&mut self) -> IndexDescriptor {
        let mut index = IndexDescriptor::default();
        let (types, shape) = ([(); 4].map(|()| self.byte()), self.byte());
        for (byte, name) in types.into_iter().zip(["a", "b", "c", "d"]) {
            let (key_type, attlen, attalign) = TYPES[usize::from(byte & 31) % TYPES.len()];
            let mut key = IndexKey::default();
            (key.descending, key.nulls_first) = (byte & 32 != 0, byte & 64 != 0);
            key.order = KeyOrder::Known(key_type);
            let mut column = Column::new(name, byte.into(), attlen, attalign).unwrap();
            if byte & 128 != 0 {
                key.order = KeyOrder::Array(column, key.order.into());
                column = Column::new(name, byte.into(), -1, b'd').unwrap();
            }
            index.keys.push(key);
            index.columns.push(column);
        }
        let columns = 1 + usize::from(shape & 3);
        index.columns.truncate(columns);
        index.keys.truncate(columns - usize::from(shape & 4 != 0 && columns > 1));
        index.unique = shape & 8 != 0;
        index.fillfactor = Some(self.byte());
        index
    }
}
