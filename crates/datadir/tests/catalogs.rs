//! Compares with real servers the facts that only the library exposes. The tests of the command
//! cover the other facts.

use std::fs;
use std::sync::Arc;

use datadir::pagefile::{Findings, KeyOrder, KeyType, ProblemKind, ScanOptions};
use datadir::{Catalog, Columns, DataDir, Database, Entry};
use testkit::shop::SHOP;
use testkit::{MAJORS, cluster_fixtures};

#[test]
fn columns_options_and_definitions_match_the_server() {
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

fn shop_of(cluster: &DataDir) -> (Arc<Database>, Catalog) {
    let databases = cluster.databases(&ScanOptions::new()).unwrap().list;
    let shop = databases.into_iter().find(|database| database.name == SHOP).unwrap();
    let catalog = cluster.catalog(&shop, Columns::OfIndexes, &ScanOptions::new()).unwrap();
    (shop, catalog)
}

fn entry<'a>(catalog: &'a Catalog, name: &str) -> &'a Entry {
    catalog.entries.iter().find(|it| it.name == name && &*it.schema != "Odd Names").unwrap()
}

#[test]
fn orders_are_resolved_from_catalogs_that_are_read_once() {
    let (copied, _) = cluster_fixtures::unpack(19);
    let cluster = DataDir::open(&copied.path).unwrap();
    let (shop, catalog) = shop_of(&cluster);
    let order = |name| {
        let mut index = entry(&catalog, name).index.as_ref().unwrap().descriptor.clone();
        let findings = cluster.resolve_orders(&shop, &mut index, &ScanOptions::new()).unwrap();
        assert_eq!(findings, Findings::default());
        index.keys.remove(0).order
    };
    assert_eq!(order("orders_pkey"), KeyOrder::Known(KeyType::Int8));
    fs::remove_dir_all(copied.path.join("base")).unwrap();
    assert_eq!(order("customers_email_key"), KeyOrder::Known(KeyType::Text));

    // Defined as `(lower(state)) INCLUDE (id)`.
    assert_eq!(entry(&catalog, "orders_open").index.as_ref().unwrap().table_columns, [0, 1]);
    // The fixture's transaction IDs begin at 1,048,400, and the next few hundred transactions
    // create the tables.
    assert!((1_048_400..1_049_000).contains(&entry(&catalog, "orders").frozen_xid));
    assert_eq!(entry(&catalog, "orders_pkey").frozen_xid, 0);
}

#[test]
fn each_problem_of_the_catalogs_has_its_kind() {
    let (copied, _) = cluster_fixtures::unpack(18);
    let cluster = DataDir::open(&copied.path).unwrap();
    let pg_index = copied.path.join(entry(&shop_of(&cluster).1, "pg_index").path.as_ref().unwrap());
    let first_kind = || shop_of(&cluster).1.findings.problems.listed()[0].kind;

    fs::write(&pg_index, [0; 8192]).unwrap();
    assert_eq!(first_kind(), ProblemKind::Catalog);
    fs::remove_file(&pg_index).unwrap();
    assert_eq!(first_kind(), ProblemKind::Missing);
    fs::create_dir(&pg_index).unwrap();
    assert_eq!(first_kind(), ProblemKind::Unreadable);
    fs::write(pg_index.with_file_name("pg_filenode.map"), [0; 524]).unwrap();
    assert_eq!(first_kind(), ProblemKind::Catalog);
}

#[test]
fn a_directory_that_cannot_be_listed_is_a_problem() {
    let (copied, _) = cluster_fixtures::unpack(18);
    let cluster = DataDir::open(&copied.path).unwrap();
    let file = copied.path.join(entry(&shop_of(&cluster).1, "renamed").path.as_ref().unwrap());
    // Permissions do not stop root from listing a directory, so replace it with a file.
    let directory = file.parent().unwrap();
    fs::remove_dir_all(directory).and_then(|()| fs::write(directory, "")).unwrap();
    let problems = shop_of(&cluster).1.findings.problems;
    let [problem] = problems.listed() else { panic!("{problems:?}") };
    assert_eq!((&*problem.path, problem.kind), (directory, ProblemKind::Unreadable));
}
