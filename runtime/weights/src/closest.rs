//! Finds the model file that comes closest to a checkpoint whose `model_type` no file serves.

use serde_json::Value;
use sinter_checkpoint::Tensor;
use sinter_ir::{Library, Sketch};

use crate::config;
use crate::definitions::Definitions;
use crate::leftovers::{Leftovers, listed};

/// Lines to follow the refusal, or nothing if some file serves the config or none can read it. Before a download
/// there are no `tensors`, and the config's keys decide alone.
pub(crate) fn advice(library: &Library, config: &Value, tensors: &[Tensor]) -> String {
    let measure = |Sketch { path, model_type, graph, unread_keys }: Sketch| {
        // Dialects apply by the model's type.
        let mut config = config.clone();
        config::set(&mut config, "model_type", model_type.into());
        let dialect = Definitions::parse(library, &config, &Value::Null, tensors).ok()?.dialect;
        let leftovers = (!tensors.is_empty()).then(|| Leftovers::new(&graph, &dialect, tensors));
        let misfits = leftovers.as_ref().map_or(0, |left| left.unused.len() + left.missing.len());
        Some(((misfits, unread_keys.len(), graph.nodes.len()), path, leftovers, unread_keys))
    };
    let closest = library.sketches(config).into_iter().filter_map(measure).min_by_key(|measured| measured.0);
    let Some((_, path, leftovers, unread_keys)) = closest else { return String::new() };
    let mut lines =
        vec![format!("\nThe closest model file is {path}. Start from it, as docs/adding-a-model.md shows.")];
    if let Some(Leftovers { unused, missing }) = leftovers {
        lines.push(format!("Tensors that it does not use: {}", listed(&unused)));
        lines.push(format!("Weights that it needs, and the checkpoint lacks: {}", listed(&missing)));
    }
    lines.push(format!("Config keys that it does not read: {}", listed(&unread_keys)));
    lines.join("\n  ")
}
