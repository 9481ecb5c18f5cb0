//! `anekit inspect`.
