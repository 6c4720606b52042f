//! Finds the model that the user names, and opens whichever container holds it.

use std::path::Path;

use serde_json::Value;
use sinter_checkpoint::{Memory, ModelSource, Support, find_gguf, resolve};
use sinter_ir::{Diagnostic, ElaborateOptions, GgufDialect, Library};

use crate::error::Result;
use crate::{closest, config, definitions, gguf, library};

/// Opens a path or a hub id. Weights are downloaded only if the definitions can run them. `memory` is asked only for
/// the list of a repository's quantisations.
pub fn find_source(
    model: &str,
    models_dir: Option<&Path>,
    graph: Option<&Path>,
    hollow_cache: Option<&Path>,
    memory: &dyn Fn() -> Option<Memory>,
) -> Result<ModelSource> {
    let mut library = library::load(models_dir)?;
    let graph = graph.map(|file| library::add_graph(&mut library, file)).transpose()?;
    open_source(&resolve(model, hollow_cache, &Known { library: &library, graph, memory })?, models_dir)
}

/// Opens a folder or a GGUF file.
pub fn open_source(path: &Path, models_dir: Option<&Path>) -> Result<ModelSource> {
    match find_gguf(path, None, &|| None)? {
        Some(file) => gguf::open(&file, &library::load(models_dir)?),
        None => Ok(ModelSource::folder(path)?),
    }
}

struct Known<'a> {
    library: &'a Library,
    graph: Option<String>,
    memory: &'a dyn Fn() -> Option<Memory>,
}

fn refusal(cause: Diagnostic) -> sinter_checkpoint::Error {
    sinter_checkpoint::Error(cause.to_string())
}

impl Support for Known<'_> {
    fn check_config(&self, config: &Value) -> std::result::Result<(), sinter_checkpoint::Error> {
        let options = ElaborateOptions { graph: self.graph.clone(), ..ElaborateOptions::default() };
        // A fault in a dialect is reported when the model opens.
        let overrides = definitions::overrides(self.library, config, &Value::Null, &[]).unwrap_or_default();
        let mut config = config.clone();
        overrides.into_iter().for_each(|(key, value)| config::set(&mut config, &key, value));
        self.library.elaborate(&config, &options).map(drop).map_err(|cause| match self.graph {
            Some(_) => refusal(cause),
            None => sinter_checkpoint::Error(format!("{cause}{}", closest::advice(self.library, &config, &[]))),
        })
    }

    fn check_architecture(&self, architecture: &str) -> std::result::Result<(), sinter_checkpoint::Error> {
        GgufDialect::find(self.library, architecture).map(drop).map_err(refusal)
    }

    fn memory(&self) -> Option<Memory> {
        (self.memory)()
    }
}
