//! This crate has no code. Its manifest pins SQLite's source.
