//! The RON files under `models/chat/`: chat formats, fill-in-the-middle tokens in `infill/`, and transformers'
//! tokenizer classes in `tokenizers/`.

mod calls;
mod format;
mod infill;
mod pattern;
mod tokenizer_class;

use std::collections::BTreeMap;
use std::path::Path;

pub use calls::{Arguments, Calls, Elements, Function, Syntax};
pub use format::{CallIds, ChatFormat, ContentTags, Tags};
pub use infill::InfillTokens;
pub use pattern::{Part, Pattern};
use serde::de::DeserializeOwned;
pub use tokenizer_class::TokenizerClass;

use crate::error::Error;

const FORMATS: &str = "chat/";
const INFILL: &str = "chat/infill/";
const TOKENIZERS: &str = "chat/tokenizers/";
const VERSION: u32 = 1;

pub struct Definitions {
    /// The built-in ones, and the user's.
    formats: [Vec<ChatFormat>; 2],
    pub infill: Vec<InfillTokens>,
    pub tokenizer_classes: Vec<TokenizerClass>,
}

impl Definitions {
    /// A file in `models_dir` replaces one that the checkpoint `carried` at the same path, and that the built-in one.
    pub fn load(carried: &BTreeMap<String, String>, models_dir: Option<&Path>) -> Result<Definitions, Error> {
        let own = (carried, models_dir);
        Ok(Definitions {
            formats: parse_folder(FORMATS, own, |format: &mut ChatFormat, path| {
                format.path = path.into();
                format.check()
            })?,
            infill: parse_folder(INFILL, own, |tokens: &mut InfillTokens, _| check_version(tokens.version))?
                .into_iter()
                .flatten()
                .collect(),
            tokenizer_classes: parse_folder(TOKENIZERS, own, |class: &mut TokenizerClass, _| {
                check_version(class.version)
            })?
            .into_iter()
            .flatten()
            .collect(),
        })
    }

    /// Of the formats that recognise the template, the one that asks for the most text. One of the user's that asks for
    /// any text comes first, so that no release takes a model away from it.
    pub fn format_of(&self, template: &str) -> Result<ChatFormat, Error> {
        let recognises = |format: &&ChatFormat| format.template_has.iter().all(|text| template.contains(text));
        let matched_bytes = |format: &&ChatFormat| format.template_has.iter().map(String::len).sum::<usize>();
        let own = self.formats[1].iter().filter(recognises).filter(|format| matched_bytes(format) > 0);
        let any = self.formats.iter().flatten().filter(recognises);
        let best = own.max_by_key(matched_bytes).or_else(|| any.max_by_key(matched_bytes));
        best.cloned().ok_or_else(|| Error(format!("no file in {FORMATS} recognises this model's chat template")))
    }
}

fn check_version(version: u32) -> Result<(), String> {
    if version == VERSION { Ok(()) } else { Err(format!("`version` is {version}; this release reads {VERSION}")) }
}

/// The built-in files of one folder, and the user's.
fn parse_folder<T: DeserializeOwned>(
    folder: &str,
    (carried, models_dir): (&BTreeMap<String, String>, Option<&Path>),
    finish: impl Fn(&mut T, &str) -> Result<(), String>,
) -> Result<[Vec<T>; 2], Error> {
    let carried = carried.iter().filter_map(|(path, text)| Some((path.strip_prefix(folder)?.to_owned(), text.clone())));
    let mut own = BTreeMap::from_iter(carried.filter(|(name, _)| !name.contains('/')));
    own.extend(models_dir.map(|root| read_folder(&root.join(folder))).transpose()?.unwrap_or_default());
    let built_in = sinter_models::FILES.iter().filter_map(|(path, text)| Some((path.strip_prefix(folder)?, *text)));
    let built_in = built_in.filter(|(name, _)| !name.contains('/') && !own.contains_key(*name));
    let options = ron::Options::default().with_default_extension(ron::extensions::Extensions::IMPLICIT_SOME);
    let parse = |(name, text): (&str, &str)| {
        let (path, parsed) = (format!("{folder}{name}"), options.from_str(text));
        let mut parsed = parsed.map_err(|error| Error(format!("{path}:{error}")))?;
        finish(&mut parsed, &path).map(|()| parsed).map_err(|cause| Error(format!("{path}: {cause}")))
    };
    let own = own.iter().map(|(name, text)| (name.as_str(), text.as_str()));
    Ok([built_in.map(parse).collect::<Result<_, _>>()?, own.map(parse).collect::<Result<_, _>>()?])
}

fn read_folder(folder: &Path) -> Result<BTreeMap<String, String>, Error> {
    let mut files = BTreeMap::new();
    if !folder.is_dir() {
        return Ok(files);
    }
    let unreadable = |cause| Error(format!("{}: {cause}", folder.display()));
    for entry in folder.read_dir().map_err(unreadable)? {
        let name = entry.map_err(unreadable)?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".ron") && !name.starts_with('.') {
            let text =
                sinter_checkpoint::SmallFiles::Folder(folder.into()).read_string(&name).map_err(|bad| Error(bad.0))?;
            files.extend(text.map(|text| (name, text)));
        }
    }
    Ok(files)
}
