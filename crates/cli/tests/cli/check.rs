//! `anekit check`.
