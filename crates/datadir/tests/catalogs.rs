//! What only the library tells, against the servers' answers. The command's tests hold the rest to them.

use datadir::pagefile::ScanOptions;
use datadir::{Columns, DataDir};
use testkit::shop::SHOP;
use testkit::{MAJORS, cluster_fixtures};

#[test]
fn columns_options_and_definitions_are_the_servers() {
    for major in MAJORS {
        let (copied, answers) = cluster_fixtures::unpack(major);
        let (cluster, options) = (DataDir::open(&copied.path).unwrap(), ScanOptions::new());
        let databases = cluster.databases(&options).unwrap().list;
        let shop = databases.iter().find(|database| database.name == SHOP).unwrap();
        let entries = cluster.catalog(shop, Columns::All, &options).unwrap().entries;

        for server in answers.census.0.iter().filter(|it| it.text("database") == SHOP) {
            let name = (server.text("schema"), server.text("name"));
            let entry = entries.iter().find(|it| (&*it.schema, &*it.name) == name).unwrap();
            let index = entry.index.as_ref().map(|index| &index.descriptor);
            let columns = index.map_or(&entry.columns, |index| &index.columns);
            let columns: Vec<_> = columns.iter().map(|it| (it.name.clone(), it.type_oid)).collect();
            let options: Vec<_> =
                entry.options.iter().map(|(name, it)| format!("{name}={it}")).collect();
            assert_eq!(
                (&columns, &options),
                (&server.columns, &server.options),
                "{entry} on {major}"
            );
            let flags = (index.map(|it| it.unique), index.is_some_and(|it| it.partial));
            assert_eq!(flags, (server.unique, server.partial), "{entry} on {major}");
        }

        // Defined as `(customer DESC) WITH (fillfactor = '0x46')`.
        let entry = entries.iter().find(|entry| entry.name == "orders_customer").unwrap();
        let index = &entry.index.as_ref().unwrap().descriptor;
        let [key] = &index.keys[..] else { panic!("{index:?}") };
        assert_eq!((index.fillfactor, key.descending, key.nulls_first), (Some(70), true, true));
    }
}
