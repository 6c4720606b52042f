//! Sinter's chat templates and HTTP APIs.
