//! `anekit cache`.
