//! `anekit estimate`.
