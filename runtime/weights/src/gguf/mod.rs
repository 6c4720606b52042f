//! Presents a GGUF model as the small files and the tensors that its Hugging Face folder would have.

mod table;
mod tokenizer;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use sinter_checkpoint::{ARCHITECTURE_KEY, BlockType, Gguf, GgufType, ModelSource, Rearrangement};
use sinter_ir::{GgufDialect, Library, Scheme};

use self::table::Table;
use crate::definitions::Definitions;
use crate::elem::{own_dtype, wide_float};
use crate::error::{Error, Result};

const TOKENIZER_FILE: &str = "tokenizer.json";
/// The metadata of a vision tower. All other keys of a companion repeat the model's, or describe the file.
const TOWER_KEYS: &str = "clip.";

/// Reads the headers of the file at `path`, of its other parts and of its companions.
pub(crate) fn open(path: &Path, library: &Library) -> Result<ModelSource> {
    let types = types(&Definitions::alone(library)?.schemes);
    let open = |path: &Path| Gguf::open(path, &|id| types.get(&id).cloned());
    let mut gguf = open(path)?;
    let path = gguf.path.clone();
    let fail = |cause: &dyn std::fmt::Display| Error(format!("{}: {cause}", path.display()));
    let architecture = gguf.keys.get(ARCHITECTURE_KEY).cloned().unwrap_or_default();
    let name = architecture.as_str().ok_or_else(|| fail(&format!("the header has no {ARCHITECTURE_KEY}")))?;
    let dialect = GgufDialect::find(library, name).map_err(|cause| fail(&cause))?;
    for companion in gguf.companions() {
        match open(&companion).and_then(|opened| add_companion(&mut gguf, opened)) {
            Ok(()) => tracing::info!("also reading {}", companion.display()),
            Err(cause) => tracing::warn!("a file beside the model is left out: {cause}"),
        }
    }

    let mut table = Table(Rearrangement::new(gguf.checkpoint));
    let files = dialect.translate(&gguf.keys, &mut table).map_err(|cause| fail(&cause))?;
    let has_tower = files.get("config.json").is_some_and(|config| config.get("vision_config").is_some());
    if !has_tower && gguf.keys.keys().any(|key| key.starts_with(TOWER_KEYS)) {
        tracing::warn!("images will be refused, as the mmproj file is for another model or of an unknown kind");
    }
    let mut texts = BTreeMap::from_iter(files.into_iter().map(|(name, json)| (name, Ok(format!("{json:#}\n")))));
    let tokenizer = tokenizer::build(&gguf.keys, dialect.tokenizers());
    texts.insert(TOKENIZER_FILE.into(), tokenizer.map_err(|cause| sinter_checkpoint::Error(fail(&cause).0)));
    Ok(ModelSource::derived(path, texts, table.0.finish()))
}

fn add_companion(model: &mut Gguf, mut companion: Gguf) -> std::result::Result<(), sinter_checkpoint::Error> {
    let mut keys = std::mem::take(&mut companion.keys);
    let is_same_architecture = keys.get(ARCHITECTURE_KEY) == model.keys.get(ARCHITECTURE_KEY);
    keys.retain(|key, _| key.starts_with(TOWER_KEYS));
    if keys.is_empty() && !is_same_architecture {
        return Err(sinter_checkpoint::Error(format!("{}: it is of another architecture", companion.path.display())));
    }
    model.add_tensors(companion).map(|()| model.keys.extend(keys))
}

/// The type of tables of integers, which are no matrices and so have no scheme.
const I32_TYPE: u32 = 26;

/// What each type id means, from the schemes that state one. A block of one wide float is an ordinary tensor.
fn types(schemes: &[Scheme]) -> HashMap<u32, GgufType> {
    let mut types = HashMap::from([(I32_TYPE, GgufType::Plain(sinter_checkpoint::Dtype::I32))]);
    for (scheme, block) in schemes.iter().filter_map(|scheme| Some((scheme, scheme.block?))) {
        let dtype = own_dtype(scheme.planes[0].elem);
        types.entry(block.type_id).or_insert_with(|| match wide_float(dtype) {
            Some(_) if block.cols == 1 && scheme.planes.len() == 1 => GgufType::Plain(dtype),
            _ => {
                let name = scheme.name.as_str().into();
                GgufType::Blocks(BlockType { id: block.type_id, name, cols: block.cols, bytes: block.bytes })
            }
        });
    }
    types
}
