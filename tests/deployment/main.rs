//! The deployment suite.
