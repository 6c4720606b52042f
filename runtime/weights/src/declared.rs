//! Holds what the tensors were found to be against what the config declares them to be.

use std::collections::HashMap;

use regex_lite::{Regex, RegexBuilder};
use serde_json::Value;
use sinter_checkpoint::{DECLARATION_FILES, SmallFiles, Tensor};
use sinter_ir::{Dialect, Format, Matching, Matrix, ModuleList, Recipe, Scheme, Trust};

use crate::binding::BoundMatrix;
use crate::definitions::Definitions;
use crate::error::{Error, Result};
use crate::fit::Piece;
use crate::names::Names;

/// A list with more patterns than this is not tried, which bounds the time that a config can cost.
const MAX_GLOBS: usize = 4096;
const MAX_REGEXES: usize = 256;
const MAX_REGEX_BYTES: usize = 16 << 10;

/// The object in which a checkpoint declares its quantisation, or null.
pub(crate) fn find(files: &SmallFiles, config: &Value) -> Result<Value> {
    let places =
        [&config["quantization_config"], &config["text_config"]["quantization_config"], &config["quantization"]];
    let [nested_file, flat_file] = DECLARATION_FILES;
    let declared = match places.into_iter().find(|place| place.is_object()) {
        Some(declared) => declared.clone(),
        None => files.read_json(nested_file)?.unwrap_or_default()["quantization"].take(),
    };
    // The config may repeat only some of this file's keys.
    let Some(Value::Object(mut all)) = files.read_json(flat_file)? else { return Ok(declared) };
    all.extend(declared.as_object().cloned().unwrap_or_default());
    Ok(all.into())
}

/// The declarations of every dialect that applies.
pub(crate) struct Declared<'a> {
    definitions: &'a Definitions,
    declarations: Vec<Vec<List<'a>>>,
}

#[derive(Default)]
struct List<'a> {
    covers_children: bool,
    names: HashMap<String, &'a Recipe>,
    globs: Vec<(String, &'a Recipe)>,
    regexes: Vec<(Regex, &'a Recipe)>,
    /// The recipe of the modules that nothing above matches. It is `Unknown` if a pattern could not be tried.
    rest: Option<&'a Recipe>,
}

impl<'a> List<'a> {
    fn new(ModuleList { by, entries }: &'a ModuleList, dialect: &Dialect) -> List<'a> {
        let mut list = List { covers_children: matches!(by, Matching::Subtree), ..List::default() };
        for (entry, recipe) in entries {
            let (name, recipe) = (dialect.plain_name(entry).into_owned(), &**recipe);
            match by {
                Matching::Subtree if name.contains(['?', '[']) => list.rest = Some(&Recipe::Unknown),
                Matching::Subtree if name.contains('*') => match list.globs.len() < MAX_GLOBS {
                    true => list.globs.push((name, recipe)),
                    false => list.rest = Some(&Recipe::Unknown),
                },
                Matching::Subtree | Matching::Name => _ = list.names.insert(name, recipe),
                Matching::Word(word) if entry == word => list.rest = Some(recipe),
                Matching::Word(_) => {}
                Matching::Regex(prefix) => {
                    let Some(pattern) = entry.strip_prefix(prefix) else { continue };
                    let build = || RegexBuilder::new(&format!("^(?:{pattern})")).size_limit(MAX_REGEX_BYTES).build();
                    match (list.regexes.len() < MAX_REGEXES).then(build) {
                        Some(Ok(regex)) => list.regexes.push((regex, recipe)),
                        _ => list.rest = Some(&Recipe::Unknown),
                    }
                }
            }
        }
        list
    }

    /// `spelled` is the module as the files have it, and `plain` without its prefixes.
    fn recipe(&self, spelled: &str, plain: &str) -> Option<&'a Recipe> {
        let parent = |name: &&'_ str| name.rfind('.').filter(|_| self.covers_children);
        let lineage = || std::iter::successors(Some(plain), |&name| Some(&name[..parent(&name)?]));
        let named = lineage().find_map(|name| self.names.get(name));
        let is_covered = |glob: &str| lineage().chain([spelled]).any(|name| glob_matches(glob, name));
        named
            .or_else(|| self.globs.iter().find(|(glob, _)| is_covered(glob)).map(|found| &found.1))
            .or_else(|| self.regexes.iter().find(|(regex, _)| regex.is_match(spelled)).map(|found| &found.1))
            .copied()
    }
}

/// Each `*` stands for any text, dots included.
fn glob_matches(glob: &str, name: &str) -> bool {
    let mut parts = glob.split('*');
    let (head, tail) = (parts.next().unwrap_or_default(), parts.next_back().unwrap_or_default());
    let middle = name.strip_prefix(head).and_then(|rest| rest.strip_suffix(tail));
    middle.and_then(|middle| parts.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

impl<'a> Declared<'a> {
    pub fn new(definitions: &'a Definitions) -> Declared<'a> {
        let dialect = &definitions.dialect;
        let lists = |lists: &'a Vec<ModuleList>| lists.iter().map(|list| List::new(list, dialect)).collect();
        Declared { definitions, declarations: dialect.declarations().iter().map(lists).collect() }
    }

    /// The experts of a bank share a scheme, so the first stands for all.
    pub fn check(&self, names: &Names, matrix: &Matrix, bound: &BoundMatrix) -> Result<()> {
        let dialect = &self.definitions.dialect;
        let is_plain = bound.planes.len() == 1;
        match dialect.trust(&matrix.name) {
            Trust::Never => return Ok(()),
            Trust::IfQuantised if is_plain => return Ok(()),
            _ => {}
        }
        let Tensor { name: tensor, shape, .. } = names.tensor(bound.planes[0].pieces[0].tensors()[0]);
        // A stack of experts is no linear module, so exporters pass it by without listing it.
        if is_plain && matrix.experts.is_some() && shape.len() == 3 {
            return Ok(());
        }
        let spelled = tensor.rsplit_once(".weight").map_or(&**tensor, |(module, _)| module);
        for lists in &self.declarations {
            let fits = |recipe: &Recipe| self.disagreement(recipe, matrix, bound).is_none();
            let recipe = lists.iter().find_map(|list| {
                let of = |spelled: &str| list.recipe(spelled, &dialect.plain_name(spelled));
                // A fused name may also be that of a container, which says nothing of what lies in it.
                let fused = || dialect.fused_names(spelled).iter().filter_map(|name| of(name)).find(|r| fits(r));
                of(spelled).filter(|own| fits(own)).or_else(fused).or_else(|| of(spelled)).or(list.rest)
            });
            if let Some(why) = recipe.and_then(|recipe| self.disagreement(recipe, matrix, bound)) {
                return Err(Error(format!(
                    "the config declares module {spelled:?} {why}. The download may mix two revisions; if the \
                         tensors are right, remove the quantisation settings from config.json and hf_quant_config.json"
                )));
            }
        }
        Ok(())
    }

    fn disagreement(&self, recipe: &Recipe, matrix: &Matrix, bound: &BoundMatrix) -> Option<String> {
        // The built-in dialects cannot name a user's own scheme. It may stand for any quantised one, in the same sizes.
        let is_own = self.definitions.own_schemes.contains(&bound.format.scheme);
        let (schemes, codec, bits, group, is_ordered) = match recipe {
            Recipe::Refused(_) if is_own => return None,
            Recipe::Stored { schemes, codec, bits, group, is_ordered } => (schemes, codec, bits, group, *is_ordered),
            Recipe::Refused(complaint) => return Some(format!("in a way that is not supported: {complaint}")),
            Recipe::Unknown => return None,
        };
        let format = &bound.format;
        // Schemes can coincide on a small matrix, such as one scale per block and one per tensor.
        let coincides = |other: Format| (&other.planes, &other.value) == (&format.planes, &format.value);
        let mut declared = self.definitions.schemes.iter().filter(|scheme| schemes.contains(&scheme.name));
        let stands_in = |scheme: &Scheme| is_own && scheme.planes.len() > 1;
        if !declared.any(|scheme| stands_in(scheme) || scheme.format(matrix.rows, matrix.cols).is_ok_and(coincides)) {
            return Some(format!("as `{}`, but its tensors are `{}`", schemes.join("` or `"), format.scheme));
        }
        let scales = format.planes.get(1)?;
        if is_ordered && bound.column_groups.is_empty() && scales.tile_cols < matrix.cols && !is_own {
            return Some("in activation order, but no tensor gives its columns' groups".into());
        }
        let found_codec = bound.planes.iter().find_map(|plane| match plane.pieces.first()? {
            Piece::Coded { codec, .. } => self.definitions.codec_name(codec),
            _ => None,
        });
        if found_codec != codec.as_deref() && !is_own {
            let [declared, found] = [codec.as_deref(), found_codec].map(|name| name.unwrap_or("none"));
            return Some(format!("with the codec `{declared}`, but its tensors have `{found}`"));
        }
        let sizes = [("bits", bits, format.planes[0].elem.bits()), ("columns to a group", group, scales.tile_cols)];
        sizes.into_iter().find_map(|(what, declared, found)| {
            let declared = declared.filter(|&declared| declared != found as u64)?;
            Some(format!("with {declared} {what}, but its tensors have {found}"))
        })
    }
}
