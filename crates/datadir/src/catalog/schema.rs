//! The positions of the catalog columns that this crate reads, for each major version.
//!
//! Each column is looked up by name in `pagefile::release::catalogs`, and its offset is computed
//! from the columns before it.

use std::marker::PhantomData;
use std::sync::OnceLock;

use heapscan::HeapTuple;
use pagefile::format::array::Array;
use pagefile::release::RELEASES;
use pagefile::release::catalogs::{self, CatalogColumn};
use pagefile::{Column, MajorVersion, Oid, Value};

use crate::Encoding;

/// `NAMEDATALEN`.
pub(crate) const NAME_SIZE: usize = 64;

/// A tuple of a catalog. Its methods return `None` if the tuple is malformed.
#[derive(Clone, Copy)]
pub(crate) struct CatalogRow<'a>(pub HeapTuple<'a>);

impl<'a> CatalogRow<'a> {
    #[inline]
    pub fn get<T: Scalar>(self, column: FixedColumn<T>) -> Option<T> {
        T::read(self.0.data().get(column.offset..)?)
    }

    #[inline]
    pub fn name(self, column: NameColumn) -> Option<&'a [u8]> {
        self.0.data().get(column.offset..column.offset + NAME_SIZE).map(until_zero)
    }

    /// Returns `Some(None)` for NULL.
    #[inline]
    pub fn value(self, column: &VariableColumn) -> Option<Option<Value<'a>>> {
        let mut values = self.0.values_from(column.number, column.offset, &column.path);
        values.nth(column.path.len() - 1)?.ok()
    }

    /// Reads a `text` or a `name`. The result is empty for NULL, and `None` if the value is stored in
    /// a TOAST table.
    pub fn text(self, column: &VariableColumn, encoding: Encoding) -> Option<String> {
        let Some(value) = self.value(column)? else { return Some(String::new()) };
        Some(encoding.decode(until_zero(&value.decompressed()?)))
    }

    /// Reads the elements of an `int2vector` or an `oidvector`.
    #[inline]
    pub fn vector<const N: usize>(self, column: &VariableColumn) -> Option<&'a [[u8; N]]> {
        Some(Array::parse(self.value(column)??.contents()?)?.data().as_chunks().0)
    }
}

#[inline]
fn until_zero(bytes: &[u8]) -> &[u8] {
    std::ffi::CStr::from_bytes_until_nul(bytes).map_or(bytes, |text| text.to_bytes())
}

/// The Rust type of a column of fixed size.
pub(crate) trait Scalar: Copy {
    fn read(bytes: &[u8]) -> Option<Self>;
}

macro_rules! little_endian {
    ($($type:ty),*) => {$(
        impl Scalar for $type {
            #[inline]
            fn read(bytes: &[u8]) -> Option<Self> {
                bytes.first_chunk().copied().map(Self::from_le_bytes)
            }
        }
    )*};
}
little_endian!(u8, i16, i32, u32, f32);

impl Scalar for bool {
    #[inline]
    fn read(bytes: &[u8]) -> Option<Self> {
        u8::read(bytes).map(|byte| byte != 0)
    }
}

/// A column with the same offset in every row. In a catalog, the columns before the first one of
/// variable size are never NULL.
#[derive(Clone, Copy)]
pub(crate) struct FixedColumn<T> {
    offset: usize,
    kind: PhantomData<T>,
}

/// A column of the type `name` that has the same offset in every row.
pub(crate) type NameColumn = FixedColumn<[u8; NAME_SIZE]>;

/// A column at any position. To read it, the values of variable size before it are skipped.
pub(crate) struct VariableColumn {
    /// The number, counted from 0, of the first column of `path`. `offset` is that column's offset.
    number: usize,
    offset: usize,
    path: Vec<Column>,
}

trait Locate: Sized {
    /// Returns `None` if there is no column with this name and type.
    fn locate(columns: &[CatalogColumn], name: &str) -> Option<Self>;
}

/// Returns the offset of column `number`, if all columns before it have fixed sizes.
fn offset_of(columns: &[CatalogColumn], number: usize) -> Option<usize> {
    let align = |offset: usize, column: &CatalogColumn| {
        let power = b"csid".iter().position(|&code| code == column.alignment)?;
        Some(offset.next_multiple_of(1 << power))
    };
    let end = columns[..number].iter().try_fold(0, |end, column| {
        Some(align(end, column)? + usize::try_from(column.length).ok()?)
    })?;
    // A short value of variable size is stored without padding.
    if columns[number].length < 0 { Some(end) } else { align(end, &columns[number]) }
}

impl<T> Locate for FixedColumn<T> {
    fn locate(columns: &[CatalogColumn], name: &str) -> Option<Self> {
        let is_match = |it: &CatalogColumn| it.name == name && it.length == size_of::<T>() as i16;
        let offset = offset_of(columns, columns.iter().position(is_match)?)?;
        Some(Self { offset, kind: PhantomData })
    }
}

impl Locate for VariableColumn {
    fn locate(columns: &[CatalogColumn], name: &str) -> Option<Self> {
        let last = columns.iter().position(|column| column.name == name)?;
        let number = columns[..last].iter().position(|column| column.is_variable).unwrap_or(last);
        let path =
            columns[number..=last].iter().map(|it| Column::new("", 0, it.length, it.alignment));
        Some(Self {
            number,
            offset: offset_of(columns, number)?,
            path: path.collect::<Option<_>>()?,
        })
    }
}

/// This is for columns that exist only in some versions.
impl<T: Locate> Locate for Option<T> {
    fn locate(columns: &[CatalogColumn], name: &str) -> Option<Self> {
        Some(T::locate(columns, name))
    }
}

/// Declares a struct for each catalog. Each field has the name of a column, and holds that column's
/// position.
macro_rules! schema {
    ($($field:ident: $type:ident = $catalog:ident { $($column:ident: $kind:ty,)* })*) => {
        $(pub(crate) struct $type { $(pub $column: $kind,)* })*

        pub(crate) struct Schema { $(pub $field: $type,)* }

        impl Schema {
            fn new(version: MajorVersion) -> Self {
                Self {$($field: {
                    let columns: Vec<_> = catalogs::$catalog.columns(version).collect();
                    $type {$($column: Locate::locate(&columns, stringify!($column))
                        .expect(concat!("the table of releases lacks ", stringify!($column))),
                    )*}
                },)*}
            }
        }
    };
}

schema! {
    pg_database: PgDatabase = PG_DATABASE {
        oid: FixedColumn<Oid>,
        datname: NameColumn,
        encoding: FixedColumn<u32>,
        datlocprovider: Option<FixedColumn<u8>>,
        datallowconn: FixedColumn<bool>,
        datconnlimit: FixedColumn<i32>,
        dattablespace: FixedColumn<Oid>,
        datcollate: VariableColumn,
        datctype: VariableColumn,
        daticulocale: Option<VariableColumn>,
        datlocale: Option<VariableColumn>,
        daticurules: Option<VariableColumn>,
        datcollversion: Option<VariableColumn>,
    }
    pg_tablespace: PgTablespace = PG_TABLESPACE {
        oid: FixedColumn<Oid>,
        spcname: NameColumn,
    }
    pg_class: PgClass = PG_CLASS {
        oid: FixedColumn<Oid>,
        relname: NameColumn,
        relnamespace: FixedColumn<Oid>,
        relam: FixedColumn<Oid>,
        relfilenode: FixedColumn<Oid>,
        reltablespace: FixedColumn<Oid>,
        relpages: FixedColumn<u32>,
        reltuples: FixedColumn<f32>,
        reltoastrelid: FixedColumn<Oid>,
        relisshared: FixedColumn<bool>,
        relpersistence: FixedColumn<u8>,
        relkind: FixedColumn<u8>,
        relnatts: FixedColumn<i16>,
        relispartition: FixedColumn<bool>,
        relfrozenxid: FixedColumn<u32>,
        relminmxid: FixedColumn<u32>,
        reloptions: VariableColumn,
    }
    pg_am: PgAm = PG_AM {
        oid: FixedColumn<Oid>,
        amname: NameColumn,
    }
    pg_attribute: PgAttribute = PG_ATTRIBUTE {
        attrelid: FixedColumn<Oid>,
        attname: NameColumn,
        atttypid: FixedColumn<Oid>,
        attlen: FixedColumn<i16>,
        attnum: FixedColumn<i16>,
        attalign: FixedColumn<u8>,
        atthasmissing: FixedColumn<bool>,
        attmissingval: VariableColumn,
    }
    pg_index: PgIndex = PG_INDEX {
        indexrelid: FixedColumn<Oid>,
        indrelid: FixedColumn<Oid>,
        indnkeyatts: FixedColumn<i16>,
        indisunique: FixedColumn<bool>,
        indnullsnotdistinct: Option<FixedColumn<bool>>,
        indimmediate: FixedColumn<bool>,
        indisclustered: FixedColumn<bool>,
        indisreplident: FixedColumn<bool>,
        indisprimary: FixedColumn<bool>,
        indisexclusion: FixedColumn<bool>,
        indisvalid: FixedColumn<bool>,
        indkey: VariableColumn,
        indcollation: VariableColumn,
        indclass: VariableColumn,
        indoption: VariableColumn,
        indexprs: VariableColumn,
        indpred: VariableColumn,
    }
    pg_inherits: PgInherits = PG_INHERITS {
        inhrelid: FixedColumn<Oid>,
        inhparent: FixedColumn<Oid>,
    }
    pg_namespace: PgNamespace = PG_NAMESPACE {
        oid: FixedColumn<Oid>,
        nspname: NameColumn,
    }
    pg_opclass: PgOpclass = PG_OPCLASS {
        oid: FixedColumn<Oid>,
        opcmethod: FixedColumn<Oid>,
        opcname: NameColumn,
        opcnamespace: FixedColumn<Oid>,
        opcfamily: FixedColumn<Oid>,
        opcintype: FixedColumn<Oid>,
        opcdefault: FixedColumn<bool>,
    }
    pg_collation: PgCollation = PG_COLLATION {
        oid: FixedColumn<Oid>,
        collname: NameColumn,
        collnamespace: FixedColumn<Oid>,
        collprovider: FixedColumn<u8>,
        collisdeterministic: FixedColumn<bool>,
        collcollate: VariableColumn,
        collctype: VariableColumn,
        colliculocale: Option<VariableColumn>,
        colllocale: Option<VariableColumn>,
        collicurules: Option<VariableColumn>,
        collversion: VariableColumn,
    }
    pg_amproc: PgAmproc = PG_AMPROC {
        amprocfamily: FixedColumn<Oid>,
        amproclefttype: FixedColumn<Oid>,
        amprocrighttype: FixedColumn<Oid>,
        amprocnum: FixedColumn<i16>,
        amproc: FixedColumn<Oid>,
    }
    pg_constraint: PgConstraint = PG_CONSTRAINT {
        conindid: FixedColumn<Oid>,
    }
    pg_type: PgType = PG_TYPE {
        oid: FixedColumn<Oid>,
        typname: NameColumn,
        typlen: FixedColumn<i16>,
        typtype: FixedColumn<u8>,
        typelem: FixedColumn<Oid>,
        typalign: FixedColumn<u8>,
        typbasetype: FixedColumn<Oid>,
    }
    pg_enum: PgEnum = PG_ENUM {
        oid: FixedColumn<Oid>,
        enumtypid: FixedColumn<Oid>,
        enumsortorder: FixedColumn<f32>,
        enumlabel: NameColumn,
    }
    pg_partitioned_table: PgPartitionedTable = PG_PARTITIONED_TABLE {
        partrelid: FixedColumn<Oid>,
        partstrat: FixedColumn<u8>,
        partattrs: VariableColumn,
        partclass: VariableColumn,
        partcollation: VariableColumn,
        partexprs: VariableColumn,
    }
}

impl Schema {
    /// `version` must be a supported version.
    pub fn of(version: MajorVersion) -> &'static Self {
        static SCHEMAS: [OnceLock<Schema>; RELEASES.len()] = [const { OnceLock::new() }; _];
        SCHEMAS[(version.0 - MajorVersion::OLDEST.0) as usize].get_or_init(|| Self::new(version))
    }
}
