//! The columns of the system catalogs that pgscan reads, in every version.
//!
//! Each list begins with the catalog's first column and ends with the last one that is read. A live
//! test compares the lists with each server's `pg_attribute`.

use crate::{MajorVersion, Oid};

/// A system catalog.
#[derive(Debug)]
pub struct SystemCatalog {
    /// The name of its table.
    pub name: &'static str,
    /// The OID of its table.
    pub oid: Oid,
    columns: &'static [CatalogColumn],
}

/// A column, and the range of major versions that have it at this position.
#[derive(Clone, Copy, Debug)]
pub struct CatalogColumn {
    /// `attname`.
    pub name: &'static str,
    /// `attlen`.
    pub length: i16,
    /// `attalign`.
    pub alignment: u8,
    /// Whether the value can be NULL or vary in size. The later columns then have no fixed offset.
    pub is_variable: bool,
    since: u32,
    until: u32,
}

impl SystemCatalog {
    /// Returns the catalog's columns in one version, in order.
    pub fn columns(&self, version: MajorVersion) -> impl Iterator<Item = CatalogColumn> + use<> {
        let major = version.0;
        self.columns.iter().copied().filter(move |it| (it.since..=it.until).contains(&major))
    }
}

impl CatalogColumn {
    const fn nullable(self) -> Self {
        Self { is_variable: true, ..self }
    }

    const fn since(self, major: u32) -> Self {
        Self { since: major, ..self }
    }

    /// `major` is the last version that has the column.
    const fn until(self, major: u32) -> Self {
        Self { until: major, ..self }
    }
}

const fn column(name: &'static str, length: i16, alignment: u8) -> CatalogColumn {
    CatalogColumn { name, length, alignment, is_variable: length < 0, since: 0, until: u32::MAX }
}

/// `bool` or `"char"`.
const fn byte(name: &'static str) -> CatalogColumn {
    column(name, 1, b'c')
}

const fn int2(name: &'static str) -> CatalogColumn {
    column(name, 2, b's')
}

/// `int4`, `oid`, `xid` or `float4`.
const fn word(name: &'static str) -> CatalogColumn {
    column(name, 4, b'i')
}

const fn name(name: &'static str) -> CatalogColumn {
    column(name, 64, b'c')
}

/// A text, a vector, or an array whose elements need no more than four-byte alignment.
const fn varlena(name: &'static str) -> CatalogColumn {
    column(name, -1, b'i')
}

/// Every catalog that pgscan reads.
pub const ALL: [&SystemCatalog; 15] = [
    &PG_DATABASE,
    &PG_TABLESPACE,
    &PG_CLASS,
    &PG_AM,
    &PG_ATTRIBUTE,
    &PG_INDEX,
    &PG_INHERITS,
    &PG_NAMESPACE,
    &PG_OPCLASS,
    &PG_COLLATION,
    &PG_TYPE,
    &PG_AMPROC,
    &PG_CONSTRAINT,
    &PG_ENUM,
    &PG_PARTITIONED_TABLE,
];

/// The databases.
pub const PG_DATABASE: SystemCatalog = SystemCatalog {
    name: "pg_database",
    oid: 1262,
    columns: &[
        word("oid"),
        name("datname"),
        word("datdba"),
        word("encoding"),
        name("datcollate").until(14),
        name("datctype").until(14),
        byte("datlocprovider").since(15),
        byte("datistemplate"),
        byte("datallowconn"),
        byte("dathasloginevt").since(17),
        word("datconnlimit"),
        word("datlastsysoid").until(14),
        word("datfrozenxid"),
        word("datminmxid"),
        word("dattablespace"),
        varlena("datcollate").since(15),
        varlena("datctype").since(15),
        varlena("daticulocale").since(15).until(16),
        varlena("datlocale").since(17),
        varlena("daticurules").since(16),
        varlena("datcollversion").since(15),
    ],
};

/// The tablespaces.
pub const PG_TABLESPACE: SystemCatalog =
    SystemCatalog { name: "pg_tablespace", oid: 1213, columns: &[word("oid"), name("spcname")] };

/// The relations.
pub const PG_CLASS: SystemCatalog = SystemCatalog {
    name: "pg_class",
    oid: 1259,
    columns: &[
        word("oid"),
        name("relname"),
        word("relnamespace"),
        word("reltype"),
        word("reloftype"),
        word("relowner"),
        word("relam"),
        word("relfilenode"),
        word("reltablespace"),
        word("relpages"),
        word("reltuples"),
        word("relallvisible"),
        word("relallfrozen").since(18),
        word("reltoastrelid"),
        byte("relhasindex"),
        byte("relisshared"),
        byte("relpersistence"),
        byte("relkind"),
        int2("relnatts"),
        int2("relchecks"),
        byte("relhasrules"),
        byte("relhastriggers"),
        byte("relhassubclass"),
        byte("relrowsecurity"),
        byte("relforcerowsecurity"),
        byte("relispopulated"),
        byte("relreplident"),
        byte("relispartition"),
        word("relrewrite"),
        word("relfrozenxid"),
        word("relminmxid"),
        varlena("relacl").until(15),
        column("relacl", -1, b'd').since(16),
        varlena("reloptions"),
    ],
};

/// The access methods.
pub const PG_AM: SystemCatalog =
    SystemCatalog { name: "pg_am", oid: 2601, columns: &[word("oid"), name("amname")] };

/// The columns of relations.
pub const PG_ATTRIBUTE: SystemCatalog = SystemCatalog {
    name: "pg_attribute",
    oid: 1249,
    columns: &[
        word("attrelid"),
        name("attname"),
        word("atttypid"),
        word("attstattarget").until(15),
        int2("attlen"),
        int2("attnum"),
        word("attndims").until(15),
        word("attcacheoff").until(17),
        word("atttypmod"),
        int2("attndims").since(16),
        byte("attbyval"),
        byte("attstorage").until(13),
        byte("attalign"),
        byte("attstorage").since(14),
        byte("attcompression").since(14),
        byte("attnotnull"),
        byte("atthasdef"),
        byte("atthasmissing"),
        byte("attidentity"),
        byte("attgenerated"),
        byte("attisdropped"),
        byte("attislocal"),
        word("attinhcount").until(15),
        int2("attinhcount").since(16),
        int2("attstattarget").since(16).until(16),
        word("attcollation"),
        int2("attstattarget").nullable().since(17),
        varlena("attacl").until(15),
        column("attacl", -1, b'd').since(16),
        varlena("attoptions"),
        varlena("attfdwoptions"),
        column("attmissingval", -1, b'd'),
    ],
};

/// The indexes.
pub const PG_INDEX: SystemCatalog = SystemCatalog {
    name: "pg_index",
    oid: 2610,
    columns: &[
        word("indexrelid"),
        word("indrelid"),
        int2("indnatts"),
        int2("indnkeyatts"),
        byte("indisunique"),
        byte("indnullsnotdistinct").since(15),
        byte("indisprimary"),
        byte("indisexclusion"),
        byte("indimmediate"),
        byte("indisclustered"),
        byte("indisvalid"),
        byte("indcheckxmin"),
        byte("indisready"),
        byte("indislive"),
        byte("indisreplident"),
        varlena("indkey"),
        varlena("indcollation"),
        varlena("indclass"),
        varlena("indoption"),
        varlena("indexprs"),
        varlena("indpred"),
    ],
};

/// The parents of partitions and of other child tables.
pub const PG_INHERITS: SystemCatalog = SystemCatalog {
    name: "pg_inherits",
    oid: 2611,
    columns: &[word("inhrelid"), word("inhparent")],
};

/// The schemas.
pub const PG_NAMESPACE: SystemCatalog =
    SystemCatalog { name: "pg_namespace", oid: 2615, columns: &[word("oid"), name("nspname")] };

/// The operator classes.
pub const PG_OPCLASS: SystemCatalog = SystemCatalog {
    name: "pg_opclass",
    oid: 2616,
    columns: &[
        word("oid"),
        word("opcmethod"),
        name("opcname"),
        word("opcnamespace"),
        word("opcowner"),
        word("opcfamily"),
        word("opcintype"),
        byte("opcdefault"),
    ],
};

/// The collations.
pub const PG_COLLATION: SystemCatalog = SystemCatalog {
    name: "pg_collation",
    oid: 3456,
    columns: &[
        word("oid"),
        name("collname"),
        word("collnamespace"),
        word("collowner"),
        byte("collprovider"),
        byte("collisdeterministic"),
        word("collencoding"),
        name("collcollate").until(14),
        name("collctype").until(14),
        varlena("collcollate").since(15),
        varlena("collctype").since(15),
        varlena("colliculocale").since(15).until(16),
        varlena("colllocale").since(17),
        varlena("collicurules").since(16),
        varlena("collversion"),
    ],
};

/// The support functions of operator families.
pub const PG_AMPROC: SystemCatalog = SystemCatalog {
    name: "pg_amproc",
    oid: 2603,
    columns: &[
        word("oid"),
        word("amprocfamily"),
        word("amproclefttype"),
        word("amprocrighttype"),
        int2("amprocnum"),
        word("amproc"),
    ],
};

/// The constraints.
pub const PG_CONSTRAINT: SystemCatalog = SystemCatalog {
    name: "pg_constraint",
    oid: 2606,
    columns: &[
        word("oid"),
        name("conname"),
        word("connamespace"),
        byte("contype"),
        byte("condeferrable"),
        byte("condeferred"),
        byte("conenforced").since(18),
        byte("convalidated"),
        word("conrelid"),
        word("contypid"),
        word("conindid"),
    ],
};

/// The data types.
pub const PG_TYPE: SystemCatalog = SystemCatalog {
    name: "pg_type",
    oid: 1247,
    columns: &[
        word("oid"),
        name("typname"),
        word("typnamespace"),
        word("typowner"),
        int2("typlen"),
        byte("typbyval"),
        byte("typtype"),
        byte("typcategory"),
        byte("typispreferred"),
        byte("typisdefined"),
        byte("typdelim"),
        word("typrelid"),
        word("typsubscript").since(14),
        word("typelem"),
        word("typarray"),
        word("typinput"),
        word("typoutput"),
        word("typreceive"),
        word("typsend"),
        word("typmodin"),
        word("typmodout"),
        word("typanalyze"),
        byte("typalign"),
        byte("typstorage"),
        byte("typnotnull"),
        word("typbasetype"),
    ],
};

/// The values of enums.
pub const PG_ENUM: SystemCatalog = SystemCatalog {
    name: "pg_enum",
    oid: 3501,
    columns: &[word("oid"), word("enumtypid"), word("enumsortorder"), name("enumlabel")],
};

/// The partition keys of tables.
pub const PG_PARTITIONED_TABLE: SystemCatalog = SystemCatalog {
    name: "pg_partitioned_table",
    oid: 3350,
    columns: &[
        word("partrelid"),
        byte("partstrat"),
        int2("partnatts"),
        word("partdefid"),
        varlena("partattrs"),
        varlena("partclass"),
        varlena("partcollation"),
        varlena("partexprs"),
    ],
};
