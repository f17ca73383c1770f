//! Backup repositories beside their tools.
