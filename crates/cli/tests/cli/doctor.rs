//! `anekit doctor`.
