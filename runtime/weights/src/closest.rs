//! Finds the model file that comes closest to a checkpoint whose `model_type` no file serves.

use serde_json::Value;
use sinter_checkpoint::Tensor;
use sinter_ir::{Library, Sketch};

use crate::config;
use crate::definitions::{Definitions, dialects_of};
use crate::leftovers::{Leftovers, listed};

/// Lines to follow the refusal, or nothing if some file serves the config or none can read it. Before a download
/// there are no `tensors`, and the config's keys decide alone.
pub(crate) fn advice(library: &Library, config: &Value, tensors: &[Tensor]) -> String {
    // Dialects apply by the model's type.
    let as_its_own = |sketch: &Sketch| {
        let mut config = config.clone();
        config::set(&mut config, "model_type", sketch.model_type.clone().into());
        config
    };
    let measure = |sketch: Sketch| {
        let dialect = Definitions::parse(library, &as_its_own(&sketch), &Value::Null, tensors).ok()?.dialect;
        let leftovers = (!tensors.is_empty()).then(|| Leftovers::new(&sketch.graph, &dialect, tensors));
        let misfits =
            leftovers.as_ref().map_or(0, |left| left.unused.len() + left.missing.len() + left.misshapen.len());
        let rank = (misfits, sketch.unread_keys.len(), sketch.refusal.is_some(), sketch.graph.nodes.len());
        Some((rank, sketch, leftovers))
    };
    let closest = library.sketches(config).into_iter().filter_map(measure).min_by_key(|measured| measured.0);
    let Some((_, sketch, leftovers)) = closest else { return String::new() };
    let path = &sketch.path;
    let mut lines = vec![format!(
        "\nThe closest model file is {path}, which `sinter builtin {path}` prints. Start from it, as docs/adding-a-model.md shows."
    )];
    let (applying, mut needed) =
        (dialects_of(library, config, tensors), dialects_of(library, &as_its_own(&sketch), tensors));
    needed.retain(|dialect| !applying.contains(dialect));
    lines.extend(
        needed.iter().map(|dialect| format!("It needs a copy of {dialect}, with this model_type in its `when`.")),
    );
    if let Some(Leftovers { unused, missing, misshapen }) = leftovers {
        lines.push(format!("Tensors that it does not use: {}", listed(&unused)));
        lines.push(format!("Weights that it needs, and the checkpoint lacks: {}", listed(&missing)));
        lines.extend((!misshapen.is_empty()).then(|| format!("Tensors of another shape: {}", listed(&misshapen))));
    }
    lines.push(format!("Config keys that it does not read: {}", listed(&sketch.unread_keys)));
    lines.extend(sketch.refusal.map(|why| format!("With that file as it stands, {why}")));
    lines.join("\n  ")
}
