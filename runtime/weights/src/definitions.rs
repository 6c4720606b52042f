//! The schemes, codecs and dialects of a library, parsed.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value};
use sinter_checkpoint::Tensor;
use sinter_ir::{Codec, Dialect, Facts, GGUF_DIALECTS, Library, Origin, Scheme, parse_table};

use crate::error::{Error, Result};

const SCHEMES: &str = "schemes/";
const CODECS: &str = "schemes/codecs/";
const TABLES: &str = "schemes/tables/";
const DIALECTS: &str = "dialects/";

#[derive(Default)]
pub(crate) struct Definitions {
    /// Unquantised schemes come first, and those of blocks last.
    pub schemes: Vec<Scheme>,
    /// The names of the schemes that are not built in.
    pub own_schemes: Vec<String>,
    pub codecs: HashMap<String, Arc<Codec>>,
    pub dialect: Dialect,
}

/// GGUF dialects have a syntax of their own, and apply before these.
fn is_dialect(path: &str) -> bool {
    path.starts_with(DIALECTS) && !path.starts_with(GGUF_DIALECTS)
}

fn names_and_shapes(tensors: &[Tensor]) -> Vec<(&str, &[usize])> {
    tensors.iter().map(|tensor| (&*tensor.name, &*tensor.shape)).collect()
}

/// The config keys that the library's dialects set for a checkpoint. A later file's value wins.
pub(crate) fn overrides(
    library: &Library,
    config: &Value,
    declared: &Value,
    tensors: &[Tensor],
) -> Result<Map<String, Value>> {
    let (mut all, facts) = (Map::new(), Facts { config, declared, tensors: &names_and_shapes(tensors) });
    for (_, source) in library.files().filter(|file| is_dialect(file.0)) {
        all.extend(Dialect::overrides(source, facts)?);
    }
    Ok(all)
}

/// The paths of the dialects that apply to a checkpoint.
pub(crate) fn dialects_of<'a>(library: &'a Library, config: &Value, tensors: &[Tensor]) -> Vec<&'a str> {
    let facts = Facts { config, declared: &Value::Null, tensors: &names_and_shapes(tensors) };
    let applying =
        library.files().filter(|(path, file)| is_dialect(path) && Dialect::applies(file, facts).unwrap_or(false));
    applying.map(|(path, _)| path).collect()
}

impl Definitions {
    /// The definitions for a model that has no checkpoint.
    pub fn alone(library: &Library) -> Result<Definitions> {
        Definitions::parse(library, &Value::Null, &Value::Null, &[])
    }

    pub fn codec_name(&self, codec: &Arc<Codec>) -> Option<&str> {
        self.codecs.iter().find(|known| Arc::ptr_eq(known.1, codec)).map(|known| &**known.0)
    }

    /// The other arguments decide which dialects apply.
    pub fn parse(library: &Library, config: &Value, declared: &Value, tensors: &[Tensor]) -> Result<Definitions> {
        let tensors = names_and_shapes(tensors);
        let mut all = Definitions::default();
        let mut tables = HashMap::new();
        for (path, source) in library.files() {
            if let Some(name) = path.trim_end_matches(".ron").strip_prefix(TABLES) {
                tables.insert(name, Arc::new(parse_table(source)?));
            }
        }
        for (path, source) in library.files().filter(|(path, _)| !path.starts_with(TABLES)) {
            let stem = path.trim_end_matches(".ron");
            if let Some(name) = stem.strip_prefix(CODECS) {
                all.codecs.insert(name.to_owned(), Arc::new(Codec::parse(source)?));
            } else if let Some(name) = stem.strip_prefix(SCHEMES) {
                all.schemes.extend(Scheme::parse(name, source, &|table| tables.get(table).cloned())?);
                if !sinter_models::FILES.iter().any(|file| file.0 == path) {
                    all.own_schemes.push(name.to_owned());
                }
            } else if is_dialect(path) {
                // A built-in dialect meets every config, some of which have misspelt keys of their own.
                if !sinter_models::FILES.contains(&(path, source.text())) {
                    Dialect::check_spelling(source, config)?;
                }
                all.dialect.add(source, Facts { config, declared, tensors: &tensors })?;
            }
        }
        all.schemes.sort_by_key(|scheme| (scheme.block.is_some(), scheme.planes.len() > 1));
        for scheme in &all.schemes {
            for origin in scheme.planes.iter().flat_map(|plane| &plane.from) {
                if let Origin::Codec(_, codec) = origin
                    && !all.codecs.contains_key(codec)
                {
                    return Err(Error(format!("{SCHEMES}{}.ron: there is no {CODECS}{codec}.ron", scheme.name)));
                }
            }
        }
        Ok(all)
    }
}
