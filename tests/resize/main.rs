//! The resize suite.
