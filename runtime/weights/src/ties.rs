//! Decides whether two matrices that the config ties are really one, as transformers does.
//!
//! If only one of them is stored, it serves as both. If both are, they stay tied only if they are equal.

use serde_json::Value;
use sinter_checkpoint::{Checkpoint, Tensor};
use sinter_ir::{Dialect, Layout};

use crate::config;
use crate::error::Result;
use crate::names::Names;

const COMPARED_BYTES: u64 = 1 << 20;

/// The module that holds a matrix, and its tensors by what follows the module's name.
struct Module<'a> {
    name: String,
    tensors: Vec<(&'a str, &'a Tensor)>,
}

/// Sets each tie's key in `config`, and tells `dialect` where the tied matrices lie.
pub(crate) fn resolve(checkpoint: &Checkpoint, dialect: &mut Dialect, config: &mut Value) -> Result<()> {
    for tie in dialect.ties().to_vec() {
        let names = Names::new(checkpoint, dialect)?;
        let (matrix, copy) = (find(&names, dialect, &tie.matrix), find(&names, dialect, &tie.copy));
        let is_tied = match (&matrix, &copy) {
            (Some(matrix), Some(copy)) => are_equal(checkpoint, matrix, copy)?,
            _ => true,
        };
        if is_tied {
            dialect.apply_tie(&tie, copy.filter(|_| matrix.is_none()).map(|copy| copy.name));
        }
        config::set(config, &tie.key, is_tied.into());
    }
    Ok(())
}

fn find<'a>(names: &'a Names, dialect: &Dialect, matrix: &str) -> Option<Module<'a>> {
    dialect.layouts(matrix).iter().map(Layout::first_module).find_map(|name| {
        let tensors =
            Vec::from_iter(names.below(&name).into_iter().map(|(full, tensor)| (&full[name.len()..], tensor)));
        // A bias or an activation scale alone is no matrix.
        tensors.iter().any(|(_, tensor)| tensor.shape.len() > 1).then_some(Module { name, tensors })
    })
}

/// Compares bytes. Equal values in two formats count as different, which costs memory but changes no result.
fn are_equal(checkpoint: &Checkpoint, a: &Module, b: &Module) -> Result<bool> {
    let headers = |module: &Module| {
        Vec::from_iter(
            module.tensors.iter().map(|(suffix, tensor)| (suffix.to_string(), tensor.dtype, tensor.shape.clone())),
        )
    };
    if headers(a) != headers(b) {
        return Ok(false);
    }
    let (mut a_bytes, mut b_bytes) = (Vec::new(), Vec::new());
    for ((_, a), (_, b)) in a.tensors.iter().zip(&b.tensors) {
        for start in (0..a.bytes).step_by(COMPARED_BYTES as usize) {
            for (tensor, bytes) in [(a, &mut a_bytes), (b, &mut b_bytes)] {
                bytes.resize(COMPARED_BYTES.min(a.bytes - start) as usize, 0);
                checkpoint.read(tensor, start, bytes)?;
            }
            if a_bytes != b_bytes {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
