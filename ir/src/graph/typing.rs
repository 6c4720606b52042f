//! What the typing rules of all ops share: the limits on a value, and checks of an operand.

use super::{DType, Node};

pub(crate) const MAX_ELEMENTS: usize = 1 << 24;
const MAX_RANK: usize = 6;
/// How far back a `Past` may look, and the longest block of a `SelectBlocks`.
pub(crate) const MAX_WINDOW_TOKENS: usize = 4096;

pub(crate) type Type = (DType, Vec<usize>);

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use require;

pub(crate) fn type_of(node: &Node) -> String {
    format!("{}{:?}", node.dtype, node.shape)
}

/// The number of elements, if the shape is within the limits.
pub(crate) fn count_elements(shape: &[usize]) -> Result<usize, String> {
    require!(shape.len() <= MAX_RANK, "a value has at most {MAX_RANK} axes, found {}", shape.len());
    let elements = shape.iter().fold(1usize, |product, &size| product.saturating_mul(size));
    require!((1..=MAX_ELEMENTS).contains(&elements), "a value has 1 to {MAX_ELEMENTS} elements, found {shape:?}");
    Ok(elements)
}

pub(crate) fn heads(what: &str, node: &Node) -> Result<(usize, usize), String> {
    match node.shape[..] {
        [heads, size] if node.dtype == DType::F32 => Ok((heads, size)),
        _ => Err(format!("expected {what} to be f32[heads, size], found {}", type_of(node))),
    }
}

pub(crate) fn shaped(what: &str, node: &Node, shape: &[usize]) -> Result<(), String> {
    let fits = node.dtype == DType::F32 && node.shape == shape;
    require!(fits, "expected {what} to be f32{shape:?}, found {}", type_of(node));
    Ok(())
}
