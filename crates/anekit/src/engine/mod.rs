//! Programs, surfaces and requests, for callers who drive the engine themselves.
