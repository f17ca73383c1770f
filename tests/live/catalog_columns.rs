//! Compares pgscan's lists of catalog columns with the server's `pg_attribute`.

use pgscan::pagefile::MajorVersion;
use pgscan::pagefile::release::catalogs;
use testkit::Cluster;

pub fn agree_with_server(cluster: &Cluster) {
    let version = MajorVersion(cluster.installation().major());
    for catalog in catalogs::ALL {
        let (mut ours, mut has_fixed_offset) = (Vec::new(), true);
        for column in catalog.columns(version) {
            // pgscan computes offsets on the assumption that these columns are never NULL.
            has_fixed_offset &= !column.is_variable;
            let (name, length, alignment) =
                (column.name, column.length, char::from(column.alignment));
            ours.push(format!("{}|{name}|{length}|{alignment}|{has_fixed_offset}", catalog.name));
        }
        let servers = cluster.sql(&format!(
            "SELECT attrelid::regclass, attname, attlen, attalign, (attnotnull AND attlen > 0)::text
             FROM pg_attribute WHERE attrelid = {} AND attnum BETWEEN 1 AND {} ORDER BY attnum",
            catalog.oid,
            ours.len()
        ));
        assert_eq!(ours, servers.lines().collect::<Vec<_>>(), "on {version}");
    }
}
