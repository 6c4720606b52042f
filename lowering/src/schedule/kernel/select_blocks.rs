//! The kernel of block selection.

use sinter_ir::Formula;

use super::{Described, Operand};
use crate::schedule::memory::Paging;

#[derive(Clone, Debug)]
pub struct SelectShape {
    pub heads: usize,
    pub head_size: usize,
    pub block_tokens: usize,
    pub count: usize,
    /// One head's share of a score, from its dot product.
    pub score: Formula,
    pub is_weighted: bool,
}

#[derive(Clone, Debug)]
pub struct SelectBlocks {
    pub shape: SelectShape,
    pub paging: Paging,
    pub decode: bool,
    /// The heads of a row that are columns of one `mma`.
    pub packed_heads: usize,
    /// The most blocks of tokens in a sequence, and those that one thread block scores in decode.
    pub max_blocks: usize,
    pub part_blocks: usize,
    /// The query `bf16[row][heads][d]`; keys `bf16[paged token / block_tokens][d]`, with this step's already written;
    /// the output `i64[row][count]`; and the weights `f32[row][heads]`, if the shape has any.
    pub operands: [Operand; 4],
}

impl Described for SelectBlocks {
    fn label(&self) -> &'static str {
        "select_blocks"
    }

    fn describe(&self) -> Vec<String> {
        vec![format!("{} of up to {} blocks", self.shape.count, self.max_blocks)]
    }
}
