//! The sizes and threads that a `Machine` is loaded with.

use crate::Arithmetic;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub sequences: usize,
    pub page_tokens: usize,
    /// Attention keeps a window that is shorter than this in a ring, and any other in pages.
    pub context_tokens: usize,
    /// A page takes memory only once it is written.
    pub pages: usize,
    /// Whether streamed tables are read into memory as well.
    pub holds_tables: bool,
    pub threads: usize,
    pub arithmetic: Arithmetic,
}
