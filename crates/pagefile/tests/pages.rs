//! Tests with pages and control files that real servers wrote, both intact and damaged.

use std::fs;

use pagefile::readstream::ReadStream;
use pagefile::{ControlFile, Fork, Layout, Page, PageError, Relation, checksum};
use testkit::fixtures;

#[test]
fn control_files_say_what_pg_controldata_says() {
    for fixture in fixtures::all() {
        let control = ControlFile::read(fixture.data_dir.join("global/pg_control")).unwrap();
        assert_eq!(
            (control.version.0, control.checksums),
            (fixture.major, fixture.has_checksums())
        );
        for (label, value) in [
            ("Database block size", control.layout.block_size().to_string()),
            ("Blocks per segment of large relation", control.layout.segment_blocks().to_string()),
            ("Database cluster state", control.state.to_string()),
        ] {
            assert_eq!(fixture.controldata[label], value);
        }
    }
}

#[test]
fn any_change_to_a_control_file_is_detected() {
    let bytes = fs::read(fixtures::directory(18).join("global/pg_control")).unwrap();
    for at in 0..296 {
        let mut changed = bytes.clone();
        changed[at] ^= 0x10;
        assert!(ControlFile::parse(&changed).is_err() && ControlFile::parse(&bytes[..at]).is_err());
    }
}

#[test]
fn checksums_equal_the_servers() {
    let mut pages = 0;
    for fixture in fixtures::all().iter().filter(|fixture| fixture.has_checksums()) {
        for relation in &fixture.relations {
            for (bytes, block) in fs::read(fixture.path_of(relation)).unwrap().chunks(8192).zip(0..)
            {
                let page = Page::parse(bytes).unwrap();
                assert_eq!(
                    page.stored_checksum(),
                    (!page.is_new()).then(|| checksum(bytes, block))
                );
                pages += 1;
            }
        }
    }
    assert!(pages > 200);
}

#[test]
fn a_page_view_stays_in_bounds_whatever_the_bytes() {
    let original = fs::read(fixtures::for_major(18).path("table")).unwrap()[..8192].to_vec();
    let mut random = fastrand::Rng::with_seed(1);
    let (mut refused, mut bad_items) = (0, 0);
    for _ in 0..5000 {
        let mut bytes = original.clone();
        (0..3).for_each(|_| bytes[random.usize(8..64)] = random.u8(..));
        let Ok(page) = Page::parse(&bytes) else {
            refused += 1;
            continue;
        };
        assert_eq!(24 + page.contents().len() + page.special().len(), 8192);
        assert!(page.line_pointers().len() * 4 + page.gap() <= page.contents().len());
        bad_items +=
            (0..12).filter(|&number| page.item(number) == Err(PageError::Item(number))).count();
    }
    assert!(refused > 100 && bad_items > 100);
    assert_eq!(Page::parse(&original[..100]).unwrap_err(), PageError::Length(100));
}

#[test]
fn the_items_and_free_space_of_a_new_leaf_add_up() {
    let bytes = fs::read(fixtures::for_major(18).path("ordered")).unwrap();
    let page = Page::parse(&bytes[8192..16384]).unwrap();
    let count = page.line_pointers().len();
    let used: usize =
        (1..=count as u16).map(|number| page.item(number).unwrap().unwrap().len()).sum();
    assert_eq!(count * 4 + page.gap() + used, page.contents().len());
    assert_eq!((page.item(0), page.item(count as u16 + 1)), (Ok(None), Ok(None)));
}

#[test]
fn other_block_sizes_are_read() {
    for block_size in [1024_u16, 32768] {
        let mut page = vec![0; block_size.into()];
        for (at, value) in [(12, 24), (14, block_size), (16, block_size), (18, block_size | 4)] {
            page[at..at + 2].copy_from_slice(&value.to_le_bytes());
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, page.repeat(5)).unwrap();

        let relation = Relation::open(&file).unwrap();
        assert_eq!(
            (relation.fork().layout().block_size(), relation.block_count()),
            (page.len(), 5)
        );
        let mut stream = ReadStream::open(relation.storage(), 4..5).unwrap();
        assert_eq!(*stream.next_page().unwrap().unwrap(), page);

        let wrong = Fork::open(
            file.path(),
            pagefile::PageChecks::new(Layout::new(2048, 1000).unwrap()).checksums(false),
        )
        .unwrap();
        assert!(ReadStream::open(wrong, 0..1).unwrap().next_page().is_err());
    }
}
