//! The offsets of the fields of `pg_control` in each version.

use crate::MajorVersion;

/// The byte offsets of fields in `ControlFileData` (`catalog/pg_control.h`), under their C names.
///
/// The fields up to the checkpoint's `fullPageWrites` have the same offsets in every version, so
/// they are not listed.
#[derive(Debug)]
pub(super) struct ControlLayout {
    /// This field has a transaction ID in the lower 32 bits, and its epoch in the upper 32 bits.
    pub next_xid: usize,
    pub next_multi: usize,
    /// The size of this field is that of a multixact offset, which depends on the version.
    pub next_multi_offset: usize,
    pub oldest_xid: usize,
    pub oldest_multi: usize,
    pub checkpoint_time: usize,
    pub min_recovery_point: usize,
    pub min_recovery_point_tli: usize,
    pub backup_start_point: usize,
    pub backup_end_point: usize,
    pub backup_end_required: usize,
    pub wal_log_hints: usize,
    pub max_align: usize,
    pub float_format: usize,
    pub blcksz: usize,
    pub relseg_size: usize,
    pub slru_pages_per_segment: Option<usize>,
    pub xlog_blcksz: usize,
    pub xlog_seg_size: usize,
    pub name_data_len: usize,
    pub index_max_keys: usize,
    pub float8_by_val: usize,
    pub data_checksum_version: usize,
    /// The last field. It is the CRC-32C of all the bytes before it.
    pub crc: usize,
}

impl ControlLayout {
    pub fn of(major: MajorVersion) -> &'static Self {
        match major.0 {
            ..=12 => &V12,
            13..=17 => &V13,
            18 => &V18,
            19.. => &V19,
        }
    }
}

const V12: ControlLayout = ControlLayout {
    next_xid: 64,
    next_multi: 76,
    next_multi_offset: 80,
    oldest_xid: 84,
    oldest_multi: 92,
    checkpoint_time: 104,
    min_recovery_point: 136,
    min_recovery_point_tli: 144,
    backup_start_point: 152,
    backup_end_point: 160,
    backup_end_required: 168,
    wal_log_hints: 176,
    max_align: 204,
    float_format: 208,
    blcksz: 216,
    relseg_size: 220,
    slru_pages_per_segment: None,
    xlog_blcksz: 224,
    xlog_seg_size: 228,
    name_data_len: 232,
    index_max_keys: 236,
    float8_by_val: 249,
    data_checksum_version: 252,
    crc: 288,
};

const V13: ControlLayout = ControlLayout { float8_by_val: 248, ..V12 };

const V18: ControlLayout = ControlLayout { crc: 292, ..V13 };

const V19: ControlLayout = ControlLayout {
    next_xid: 72,
    next_multi: 84,
    next_multi_offset: 88,
    oldest_xid: 96,
    oldest_multi: 104,
    checkpoint_time: 112,
    min_recovery_point: 144,
    min_recovery_point_tli: 152,
    backup_start_point: 160,
    backup_end_point: 168,
    backup_end_required: 176,
    wal_log_hints: 184,
    max_align: 212,
    float_format: 216,
    blcksz: 224,
    relseg_size: 228,
    slru_pages_per_segment: Some(232),
    xlog_blcksz: 236,
    xlog_seg_size: 240,
    name_data_len: 244,
    index_max_keys: 248,
    float8_by_val: 260,
    data_checksum_version: 268,
    crc: 308,
};
