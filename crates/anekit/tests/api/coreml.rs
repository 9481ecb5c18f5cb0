//! Core ML models.
