//! What a checkpoint holds, and what became of each tensor.

use std::collections::BTreeMap;

use sinter_checkpoint::Checkpoint;
use sinter_ir::{Dialect, Graph};

use crate::binding::Binding;
use crate::origin::Origin;

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub is_prepared: bool,
    pub stored: Tally,
    /// The tensors that are never read, by a pattern of their names.
    pub skipped: BTreeMap<String, Tally>,
    /// The keys of the config that the model file neither reads nor says that it ignores.
    pub unread_keys: Vec<String>,
    /// The group of each of the graph's matrices.
    pub groups: Vec<String>,
    /// The scheme that a draft head is narrowed to by default.
    pub draft_scheme: Option<String>,
    /// Whether the columns of some matrix, and its inputs in the graph, were sorted by their group.
    pub(crate) sorts_columns: bool,
    pub(crate) origin: Origin,
    /// The files that the weights come from, and the definitions that read them.
    pub(crate) provenance: String,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub tensors: usize,
    pub bytes: u64,
}

impl Tally {
    fn add(&mut self, bytes: u64) {
        (self.tensors, self.bytes) = (self.tensors + 1, self.bytes.saturating_add(bytes));
    }
}

impl Inventory {
    pub(crate) fn of_graph(graph: &Graph, dialect: &Dialect) -> Inventory {
        let groups = graph.matrices.iter().map(|matrix| dialect.group(&matrix.stored().name).to_owned()).collect();
        Inventory { groups, draft_scheme: dialect.draft_scheme().map(Into::into), ..Inventory::default() }
    }

    pub(crate) fn count(&mut self, checkpoint: &Checkpoint, binding: &Binding, dialect: &Dialect) {
        let mut is_read = vec![false; checkpoint.tensors().len()];
        let pieces = binding.matrices.iter().flat_map(|matrix| &matrix.planes).flat_map(|plane| &plane.pieces);
        let params = binding.params.iter().map(|param| &param.tensor);
        pieces
            .flat_map(|piece| piece.tensors())
            .chain(params)
            .chain(binding.matrices.iter().flat_map(|matrix| &matrix.column_groups))
            .for_each(|id| is_read[id.0] = true);
        self.is_prepared = checkpoint.prepared_model().is_some();
        for (tensor, is_read) in checkpoint.tensors().iter().zip(is_read) {
            self.stored.add(tensor.bytes);
            if !is_read {
                let name = dialect.plain_name(&tensor.name);
                let is_cut = self.origin.layers.zip(dialect.layer_of(&name)).is_some_and(|(kept, layer)| layer >= kept);
                let pattern = match dialect.skipping_pattern(&name) {
                    Some(pattern) => pattern.to_owned(),
                    None if is_cut => "later layers".to_owned(),
                    None => format!("*.{}", name.rsplit('.').next().unwrap_or_default()),
                };
                self.skipped.entry(pattern).or_default().add(tensor.bytes);
            }
        }
    }
}
