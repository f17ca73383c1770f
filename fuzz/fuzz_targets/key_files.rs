//! Fuzzes the parser of key lists and scan bounds, in every format and for every type.
#![no_main]

use libfuzzer_sys::fuzz_target;
use pgscan::KeyFormat;
use pgscan_fuzz::settings::Settings;

fuzz_target!(|input: &[u8]| {
    let (bytes, mut settings) = Settings::split(input);
    let (index, encoding) = (settings.index(), datadir::fuzzing::encoding(settings.byte().into()));
    let format = settings.choose(&[KeyFormat::Auto, KeyFormat::Csv, KeyFormat::Text]);
    pgscan::fuzzing::keys(&index, encoding, format, bytes);
});
