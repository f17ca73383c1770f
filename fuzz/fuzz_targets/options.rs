//! Fuzzes the parsers of storage parameters, names in every encoding, patterns and sizes.
#![no_main]

#[allow(dead_code)]
#[path = "../../src/bin/pgscan/size.rs"]
mod size;

use libfuzzer_sys::fuzz_target;
use pgscan::Pattern;

fuzz_target!(|input: &[u8]| {
    datadir::fuzzing::storage_parameters(input);

    let Some((&encoding, name)) = input.split_first() else { return };
    let name = datadir::fuzzing::encoding(encoding.into()).decode(name);

    let text = String::from_utf8_lossy(input);
    let _ = size::bytes(&text).map(size::human);
    if let Ok(pattern) = text.parse::<Pattern>() {
        pgscan::fuzzing::pattern(&pattern, &name.chars().take(63).collect::<String>());
    }
});
