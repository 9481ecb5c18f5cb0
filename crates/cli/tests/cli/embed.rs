//! `anekit embed`.
