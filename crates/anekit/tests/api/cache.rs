//! The cache of plans.
