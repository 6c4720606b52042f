//! Checkpoint files, headers and downloads.
