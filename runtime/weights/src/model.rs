//! Opens a model: its config, its graph and its weights.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use sinter_checkpoint::{ModelSource, SmallFiles};
use sinter_ir::{ContextLimit, ElaborateOptions, Format, Graph, Library, Matrix, MatrixId, Settings, Weights};
use sinter_progress::Progress;

use crate::bind::bind;
use crate::binding::Unbound;
use crate::definitions::{self, Definitions};
use crate::error::{Error, Result};
use crate::inventory::Inventory;
use crate::origin::Origin;
use crate::prepared::{Description, bind_prepared};
use crate::random::RandomWeights;
use crate::source::open_source;
use crate::stored::StoredWeights;
use crate::{closest, column_order, config, declared, library, manifest, ties, views};

#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    /// A model file to use, whatever the config's `model_type`.
    pub graph: Option<PathBuf>,
    /// A folder of definitions that add to or replace the built-in ones.
    pub models_dir: Option<PathBuf>,
    /// Keeps only the first layers.
    pub layers: Option<usize>,
    /// Random weights in the checkpoint's formats. Integer parameters and streamed tables still come from its files.
    pub dummy_weight: bool,
    /// The entries to load beside the main graph, or `*` for all. One whose weights the checkpoint lacks is left out.
    pub entries: Vec<String>,
}

#[derive(Clone)]
pub struct Model {
    pub graph: Arc<Graph>,
    pub weights: Arc<dyn Weights>,
    /// `config.json` as the model file read it, with what dialects set. It is null for a model with no checkpoint.
    pub config: Value,
    pub settings: Settings,
    /// The longest sequence that the model was trained for, or the limit in `settings` if that is less.
    pub context_tokens: Option<usize>,
    /// The entries that were left out for their config or for a weight that could not be bound, each with the reason.
    pub unbound_entries: Vec<(String, String)>,
    pub inventory: Arc<Inventory>,
}

impl Model {
    pub fn open(path: &Path, options: &ModelOptions) -> Result<Model> {
        Model::read(&open_source(path, options.models_dir.as_deref())?, options)
    }

    /// Reads headers only, unless both of two tied matrices are stored. Tensor data is read, and its values checked,
    /// when the weights are asked for it.
    pub fn read(source: &ModelSource, options: &ModelOptions) -> Result<Model> {
        let ModelSource { path: dir, files, .. } = source;
        let _reading = Progress::waiting("reading the headers");
        let mut config = config::read(files, !options.entries.is_empty())?;
        let mut checkpoint = source.checkpoint()?;
        let prepared = checkpoint.prepared_model().map(Description::parse).transpose()?;
        let carried = prepared.as_ref().map(|prepared| prepared.origin.clone()).unwrap_or_default();
        let mut library = library::load_over(&carried.definitions, options.models_dir.as_deref())?;
        let graph = options.graph.as_deref().map(|file| library::add_graph(&mut library, file)).transpose()?;
        let (graph, layers) = (graph.or(carried.graph), options.layers.or(carried.layers));
        let declared = declared::find(files, &config)?;
        let overrides = match &prepared {
            Some(_) => carried.overrides,
            None => definitions::overrides(&library, &config, &declared, checkpoint.tensors())?,
        };
        overrides.iter().for_each(|(key, value)| config::set(&mut config, key, value.clone()));
        let mut definitions = Definitions::parse(&library, &config, &declared, checkpoint.tensors())?;
        if prepared.is_none() {
            checkpoint.merge_axes(|name| definitions.dialect.merged_axis(name));
        }
        ties::resolve(&checkpoint, &mut definitions.dialect, &mut config)?;

        let mut wanted = ElaborateOptions { layers, graph, entries: options.entries.clone() };
        let (mut graph, mut settings) =
            library.elaborate_with_settings(&config, &wanted).map_err(|cause| match source.files {
                SmallFiles::Folder(_) if wanted.graph.is_some() => cause.into(),
                SmallFiles::Folder(_) => {
                    Error(format!("{cause}{}", closest::advice(&library, &config, checkpoint.tensors())))
                }
                // The user has no config to look at, so the error names the file that this one was made from.
                SmallFiles::Derived { .. } => Error(format!("{}: {cause}", source.path.display())),
            })?;
        wanted.entries = graph.entries.iter().map(|entry| entry.0.clone()).collect();
        if prepared.is_none() {
            manifest::add_tables(&mut checkpoint, dir, &graph, &definitions.dialect)?;
        }
        let mut unbound_entries = std::mem::take(&mut settings.refused_entries);
        let binding = loop {
            let bound = match &prepared {
                Some(description) => bind_prepared(&graph, &checkpoint, description),
                None => bind(&views::as_stored(&graph), &checkpoint, &definitions, layers),
            };
            match bound {
                Ok(binding) => break binding,
                Err(Unbound { entry: None, error }) => return Err(Error(format!("{}: {error}", dir.display()))),
                Err(Unbound { entry: Some(entry), error }) => {
                    wanted.entries.retain(|name| *name != entry);
                    unbound_entries.push((entry, error.0));
                    (graph, settings) = library.elaborate_with_settings(&config, &wanted)?;
                }
            }
        };
        let mut inventory = Inventory::of_graph(&graph, &definitions.dialect);
        let (own_files, own_graph) = library::own_files(&library, wanted.graph.as_deref());
        inventory.origin = Origin { definitions: own_files, graph: own_graph, layers, overrides };
        let readers = String::from_iter(library.files().map(|(_, source)| source.text()));
        inventory.provenance = format!("{} {} {declared} {readers}", checkpoint.file_stamps()?, options.dummy_weight);
        library.lost_settings(&config, &wanted)?.iter().for_each(|warning| tracing::warn!("{warning}"));
        inventory.unread_keys = library.unread_keys(&config, &wanted)?;
        // What a dialect has set is for other dialects, and may not be in the user's file.
        inventory.unread_keys.retain(|key| !inventory.origin.overrides.contains_key(key));
        inventory.count(&checkpoint, &binding, &definitions.dialect);
        // A prepared checkpoint holds each view as a matrix of its own.
        let (graph, has_views) = (Arc::new(graph), prepared.is_none());
        let bound = if has_views { Arc::new(views::as_stored(&graph).into_owned()) } else { graph.clone() };
        // A hollow checkpoint has zeros for its groups, and random codes have no order to keep.
        let orders =
            if options.dummy_weight { Default::default() } else { column_order::read(&bound, &checkpoint, &binding)? };
        inventory.sorts_columns = !orders.is_empty();
        let inventory = Arc::new(inventory);
        let stored = StoredWeights::new(bound.clone(), checkpoint, binding);
        let weights: Arc<dyn Weights> =
            if options.dummy_weight { Arc::new(RandomWeights::dummy(bound, stored)) } else { Arc::new(stored) };
        let weights = if has_views { views::apply(&graph, weights) } else { weights };
        let (graph, weights) =
            if orders.is_empty() { (graph, weights) } else { column_order::apply(&graph, weights, orders)? };

        let (trained_tokens, limit) = (config::trained_tokens(&config), settings.context_limit.as_ref());
        if let Some(ContextLimit { tokens, reason }) = limit
            && trained_tokens.is_none_or(|trained| *tokens < trained)
        {
            tracing::warn!("the context is limited to {tokens} tokens: {reason}");
        }
        let context_tokens = trained_tokens.into_iter().chain(limit.map(|limit| limit.tokens)).min();
        Ok(Model { graph, weights, config, settings, context_tokens, unbound_entries, inventory })
    }

    /// A text that differs between checkpoints that may compute different values. It reads no weight.
    pub fn identity(&self) -> String {
        let formats = Vec::from_iter((0..self.graph.matrices.len()).map(|id| self.weights.format(MatrixId(id as u32))));
        format!("{} {} {:?} {formats:?}", self.inventory.provenance, self.config, self.graph)
    }

    /// Refuses a context in which the graph would no longer compute what the original model does.
    pub fn check_context(&self, context_tokens: usize) -> Result<()> {
        match &self.settings.context_limit {
            Some(ContextLimit { tokens, reason }) if context_tokens > *tokens => Err(Error(format!(
                "--max-context can be at most {tokens} for this model, not {context_tokens}: {reason}"
            ))),
            _ => Ok(()),
        }
    }

    /// A self-contained graph file, with weights as in [`Model::with_random_weights`].
    pub fn standalone(
        file: &Path,
        models_dir: Option<&Path>,
        seed: u64,
        choose: impl FnMut(&Matrix, &[Format]) -> usize,
    ) -> Result<Model> {
        let mut library = library::load(models_dir)?;
        let graph = Some(library::add_graph(&mut library, file)?);
        Model::random(
            library.elaborate(&Value::Null, &ElaborateOptions { graph, ..ElaborateOptions::default() })?,
            &library,
            seed,
            choose,
        )
    }

    /// Like [`Model::standalone`], from the file's text.
    pub fn standalone_text(ron: &str, seed: u64, choose: impl FnMut(&Matrix, &[Format]) -> usize) -> Result<Model> {
        let (mut library, path) = (library::load(None)?, "<text>");
        library.add(path, ron);
        let options = ElaborateOptions { graph: Some(path.into()), ..ElaborateOptions::default() };
        Model::random(library.elaborate(&Value::Null, &options)?, &library, seed, choose)
    }

    /// `choose` is given each matrix with every format that fits it, bf16 first. It returns an index into them, which
    /// is taken modulo their number.
    pub fn with_random_weights(
        graph: Graph,
        seed: u64,
        choose: impl FnMut(&Matrix, &[Format]) -> usize,
    ) -> Result<Model> {
        Model::random(graph, &library::load(None)?, seed, choose)
    }

    fn random(
        graph: Graph,
        library: &Library,
        seed: u64,
        mut choose: impl FnMut(&Matrix, &[Format]) -> usize,
    ) -> Result<Model> {
        let Definitions { schemes, dialect, .. } = Definitions::alone(library)?;
        let chosen = graph.matrices.iter().map(|matrix| {
            let fitting =
                schemes.iter().filter_map(|scheme| Some((scheme, scheme.format(matrix.rows, matrix.cols).ok()?)));
            let (fitting, mut formats): (Vec<_>, Vec<_>) = fitting.unzip();
            if formats.is_empty() {
                return Err(Error(format!("no scheme fits matrix {:?}", matrix.name)));
            }
            let choice = choose(matrix, &formats) % formats.len();
            Ok((formats.swap_remove(choice), fitting[choice].planes.iter().map(|plane| plane.values).collect()))
        });
        let formats = chosen.collect::<Result<_>>()?;
        let graph = Arc::new(graph);
        Ok(Model {
            weights: Arc::new(RandomWeights::new(graph.clone(), seed, formats)),
            inventory: Arc::new(Inventory::of_graph(&graph, &dialect)),
            graph,
            config: Value::Null,
            settings: Settings::default(),
            context_tokens: None,
            unbound_entries: Vec::new(),
        })
    }
}
