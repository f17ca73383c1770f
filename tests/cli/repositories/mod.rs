//! The repositories of pgBackRest, WAL-G and Barman, on disk and in S3.
