//! Programs, surfaces and requests on `sim`.
