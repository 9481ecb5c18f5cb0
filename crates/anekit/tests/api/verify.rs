//! Checking and verifying.
