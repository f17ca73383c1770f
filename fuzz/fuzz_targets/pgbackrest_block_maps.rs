//! Fuzzes pgBackRest's block maps. The first two bytes are the block size and the hash size.
#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    if let [pages_per_block, hash_size, map @ ..] = input {
        datadir::fuzzing::pgbackrest_block_map(map, *pages_per_block, *hash_size);
    }
});
