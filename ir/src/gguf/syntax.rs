//! The files under `dialects/gguf/`, and the rules of one architecture with everything that it imports.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use crate::expr::Expr;
use crate::lifts::{check_lifts, is_lifted};
use crate::source::{Entries, Fault, Text, Version};

#[derive(Deserialize)]
#[serde(rename = "Gguf", deny_unknown_fields)]
pub(super) struct File<'a> {
    #[serde(rename = "version")]
    _version: Version,
    #[serde(borrow, default)]
    pub matches: Vec<Text<'a>>,
    #[serde(default)]
    pub imports: Vec<Text<'a>>,
    #[serde(default)]
    params: Entries<'a, Text<'a>>,
    #[serde(default)]
    requires: Entries<'a, Text<'a>>,
    #[serde(default)]
    lifts: Vec<Text<'a>>,
    #[serde(default)]
    ignores: Vec<Text<'a>>,
    #[serde(default)]
    files: Entries<'a, Entries<'a, Text<'a>>>,
    #[serde(default)]
    steps: Vec<Step<'a>>,
    #[serde(default)]
    names: Entries<'a, Text<'a>>,
    #[serde(default)]
    tokenizers: Vec<TokenizerRules>,
}

/// A change to the file's tensors. It applies to each tensor whose name fits, and `{i}` there stands for any number.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) enum Step<'a> {
    Split {
        #[serde(borrow)]
        tensor: Text<'a>,
        axis: usize,
        into: Entries<'a, Text<'a>>,
    },
    Join {
        tensors: Vec<Text<'a>>,
        axis: usize,
        into: Text<'a>,
    },
    TransposeRows {
        tensor: Text<'a>,
        grid: Text<'a>,
    },
    Flatten(Text<'a>),
    Integers {
        name: Text<'a>,
        values: Text<'a>,
    },
}

/// What a tokenizer does beyond what the metadata spells out.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename = "Tokenizer", deny_unknown_fields)]
pub struct TokenizerRules {
    /// The value of `tokenizer.ggml.model`.
    pub model: String,
    /// The values of `tokenizer.ggml.pre`.
    pub pre: Vec<String>,
    pub kind: TokenizerKind,
    /// Regular expressions that cut text into words, each within the words of the one before.
    #[serde(default)]
    pub splits: Vec<String>,
    /// Whether a word that is itself a token skips the merges.
    #[serde(default)]
    pub ignore_merges: bool,
    /// The default for files that do not say whether text is normalised to NFC.
    #[serde(default)]
    pub nfc: bool,
    /// The default for files that do not say whether a text starts with the BOS token.
    #[serde(default)]
    pub add_bos: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub enum TokenizerKind {
    /// BPE over bytes, with a list of merges.
    ByteLevel,
    /// BPE over characters, with a score for each token and a fallback to bytes.
    SentencePiece,
    /// The same, with a list of merges in place of the scores.
    MergedPieces,
}

#[derive(Default)]
pub(super) struct Rules<'a> {
    pub params: HashMap<&'a str, Expr<'a>>,
    /// Each complaint, with the condition that avoids it.
    pub requires: Vec<(&'a str, Expr<'a>)>,
    pub ignores: Vec<&'a str>,
    pub files: BTreeMap<&'a str, BTreeMap<&'a str, Expr<'a>>>,
    pub steps: Vec<Step<'a>>,
    pub names: BTreeMap<&'a str, &'a str>,
    pub tokenizers: Vec<TokenizerRules>,
}

impl<'a> Rules<'a> {
    /// A later param, key or name replaces an earlier one. Steps run in the order in which they are added.
    pub fn add(&mut self, file: File<'a>) -> Result<(), Fault<'a>> {
        let parsed = |entries: Entries<'a, Text<'a>>| {
            entries.0.into_iter().map(|(key, text)| Ok((key, Expr::parse(text.0)?))).collect::<Result<Vec<_>, _>>()
        };
        self.params.extend(parsed(file.params)?);
        check_lifts(&file.lifts, &Vec::from_iter(self.requires.iter().map(|(complaint, _)| *complaint)))?;
        self.requires.retain(|(complaint, _)| !is_lifted(complaint, &file.lifts));
        self.requires.extend(parsed(file.requires)?);
        self.ignores.extend(file.ignores.iter().map(|key| key.0));
        for (name, keys) in file.files.0 {
            self.files.entry(name).or_default().extend(parsed(keys)?);
        }
        self.steps.extend(file.steps);
        self.names.extend(file.names.0.into_iter().map(|(stored, plain)| (stored, plain.0)));
        self.tokenizers.extend(file.tokenizers);
        Ok(())
    }
}
