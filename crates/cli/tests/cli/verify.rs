//! `anekit verify`.
