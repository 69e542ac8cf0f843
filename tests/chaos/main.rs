//! The chaos suite.
