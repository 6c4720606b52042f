//! Checks a few launches of each kernel family against the interpreter, once for each card, driver and compiler.
//!
//! Few of the cards that users own have run Sinter, and releases of NVRTC have miscompiled kernels without a word. A
//! pass is remembered in the cache. A failure is not, so the next start tries again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use sinter_device::{Device, cache_folder};
use sinter_engine::{Backend, EngineError, EngineOptions, IMAGE_ENTRIES, Image, MoeStrategy, Span, Tower};
use sinter_ir::{Data, ElaborateOptions, Format, ImageSettings, Library, Matrix};
use sinter_progress::Progress;
use sinter_tools::CheckOptions;
use sinter_weights::Model;
use tracing::subscriber::{NoSubscriber, with_default};

const GRAPH: &str = "checks/kernels.ron";
/// The prompt crosses a KV page and a chunk. One decode step then runs alone, and one in a batch.
const CHECK: CheckOptions = CheckOptions { tokens: 80, chunk_tokens: 72, decode_steps: 2, sampled_rows: 4, seed: 0 };
const CONTEXT_TOKENS: usize = 128;
/// The rows and columns of the image. In the small graph, each pixel is a patch and a token.
const IMAGE_SIZE: [usize; 2] = [4, 5];

/// What decides which kernels the check runs.
#[derive(Clone, Default, Hash)]
pub struct KernelChoices {
    pub disabled_passes: Vec<String>,
    pub is_persistent: bool,
}

/// Runs the check, unless it has passed with this card, driver, compiler and build of Sinter.
pub fn check_kernels_once(device: Box<dyn Device>, kernels: &KernelChoices) -> Result<(), EngineError> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let identity = device.identity()?;
    if !record_of(&identity, kernels)?.exists() {
        let elapsed = check_kernels(device, kernels)?;
        tracing::info!("checked the kernels against the interpreter in {elapsed:.1?}, once for {identity}");
    }
    Ok(())
}

/// Runs the check whether or not it has passed before, and returns the time that it took.
pub fn check_kernels(device: Box<dyn Device>, kernels: &KernelChoices) -> Result<Duration, EngineError> {
    let (identity, started) = (device.identity()?, Instant::now());
    let (record, _checking) = (record_of(&identity, kernels)?, Progress::waiting("checking the kernels"));
    // The log would describe the small graph as if it were the user's model.
    let outcome = with_default(NoSubscriber::default(), || run(device, kernels));
    let remedy =
        if kernels.is_persistent { ". This was in a persistent kernel: try --persistent-kernel off" } else { "" };
    let unchecked = |error| EngineError(format!("cannot check the kernels on {identity}: {error}{remedy}"));
    let Some(fault) = outcome.map_err(unchecked)? else {
        // Without the record, the next start only checks again.
        _ = std::fs::write(record, identity);
        return Ok(started.elapsed());
    };
    _ = std::fs::remove_file(record);
    Err(EngineError(format!(
        "kernels compute wrong values on {identity}: {fault}{remedy}. Update the driver, or set SINTER_NVRTC to another \
         release of NVRTC. If that does not help, please report this message; --device cpu needs no kernels"
    )))
}

/// The file whose presence says that the check has passed. The program's size and date stand for its kernels and their
/// generator, which spares every later start from generating them.
fn record_of(identity: &str, kernels: &KernelChoices) -> Result<PathBuf, EngineError> {
    let program = std::env::current_exe().and_then(std::fs::metadata).ok();
    let build = program.map(|file| (file.len(), file.modified().ok()));
    let mut hasher = DefaultHasher::new();
    (identity, kernels, build, sinter_codegen::HEADERS).hash(&mut hasher);
    Ok(cache_folder("checks")?.join(format!("{:016x}", hasher.finish())))
}

fn small_model() -> Result<Model, Box<dyn std::error::Error>> {
    let mut library = Library::new();
    sinter_models::FILES.iter().for_each(|(path, text)| library.add(path, text));
    let options = ElaborateOptions { graph: Some(GRAPH.into()), entries: vec!["*".into()], layers: None };
    let graph = library.elaborate(&Default::default(), &options)?;
    let mut model = Model::with_random_weights(graph, CHECK.seed, named_format)?;
    let max_pixels = IMAGE_SIZE[0] * IMAGE_SIZE[1];
    model.settings.images = Some(ImageSettings { token: Some(0), min_pixels: 1, max_pixels, max_aspect_ratio: 2 });
    Ok(model)
}

/// Describes the first fault that it finds.
fn run(device: Box<dyn Device>, kernels: &KernelChoices) -> Result<Option<String>, EngineError> {
    let model = small_model().map_err(|error| EngineError(error.to_string()))?;
    let options = EngineOptions {
        sequences: 2,
        chunk_tokens: Some(CHECK.chunk_tokens),
        context_tokens: Some(CONTEXT_TOKENS),
        // A cache with too few slots makes experts cross from pinned memory as well.
        moe_strategy: MoeStrategy::Offload,
        moe_cache_slots: Some(3),
        disabled_passes: kernels.disabled_passes.clone(),
        persistent: Some(kernels.is_persistent),
        ..EngineOptions::default()
    };
    let executor = &mut *sinter_gpu::load(vec![device], &model, &options, || Ok(()))?;
    let launches = sinter_tools::check(&model.graph, &*model.weights, executor, &CHECK)?.failure();
    if launches.is_some() {
        return Ok(launches);
    }
    Ok(check_replay(executor)?.or(check_tower(&model, &options, executor)?))
}

/// The tower's second entry passes on what the first one computed, so the features are compared with that.
fn check_tower(
    model: &Model,
    options: &EngineOptions,
    executor: &mut dyn Backend,
) -> Result<Option<String>, EngineError> {
    let no_tower = || EngineError(format!("{GRAPH} has no vision tower"));
    let tower = Tower::of(model, options, CONTEXT_TOKENS)?.ok_or_else(no_tower)?;
    let pixels = IMAGE_SIZE[0] * IMAGE_SIZE[1];
    let image = Image::new(IMAGE_SIZE, (0..3 * pixels).map(|at| (37 * at) as u8).collect());
    let features = executor.vision().ok_or_else(no_tower)?.encode_image(&image)?;
    let inputs = tower.inputs(&image)?.map(|(name, words)| (name, Data::I64(words)));
    let graph = model.graph.entry(IMAGE_ENTRIES[0]).ok_or_else(no_tower)?;
    let report =
        sinter_tools::check_entry(graph, &*model.weights, &inputs, ("the kernel `whole_attention`", &features))?;
    Ok(report.failure())
}

/// The first format whose codes have the element type that ends the matrix's name.
fn named_format(matrix: &Matrix, formats: &[Format]) -> usize {
    let is_named = |format: &Format| format.planes[0].elem.name().is_some_and(|name| matrix.name.ends_with(name));
    formats.iter().position(is_named).expect("a built-in scheme stores each matrix of the graph")
}

/// The comparison with the interpreter runs one launch at a time. Serving replays a CUDA graph instead, in which
/// launches overlap and the sampler follows.
fn check_replay(executor: &mut dyn Backend) -> Result<Option<String>, EngineError> {
    let span = Span::new(0, &[1], 0, &[0]);
    executor.trace(&[span], &mut |_| ())?;
    let one_by_one = executor.logits(0)?;
    // Another token goes in between, so that a launch that reads too early finds stale values.
    executor.step(&[Span { tokens: &[2], ..span }])?;
    let token = executor.step(&[span])?[0].token();
    let largest = one_by_one.iter().copied().reduce(f32::max);
    Ok(if executor.logits(0)? != one_by_one {
        Some("a decode step differs when its launches overlap, which --no-pass dependent_launch prevents".into())
    } else if one_by_one.get(token as usize).copied() != largest {
        Some(format!("the kernel `sample` chose token {token}, whose logit is not the largest"))
    } else {
        None
    })
}
