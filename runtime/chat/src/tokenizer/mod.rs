//! Text to token ids, and token ids to bytes.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{AddedToken, DecoderWrapper, Model, NormalizerWrapper, OffsetType, PreTokenizer, PreTokenizerWrapper};

use crate::definitions::{Definitions, TokenizerClass};
use crate::files::TextFiles;
use crate::shield::{self, Shield};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// What each id prints, which may be part of a character.
    bytes: Vec<Box<[u8]>>,
    controls: HashSet<u32>,
    pub(crate) shield: Shield,
    /// The tokens that end a turn.
    pub(crate) end_tokens: Vec<u32>,
    /// Decoding drops the space that SentencePiece puts before a text's first word.
    pub(crate) strips_first_space: bool,
}

impl Tokenizer {
    pub(crate) fn new(files: &TextFiles, definitions: &Definitions) -> Result<Self, String> {
        let mut inner = tokenizers::Tokenizer::from_bytes(&files.tokenizer).map_err(|error| error.to_string())?;
        let classes = &definitions.tokenizer_classes;
        let byte_level = inner.get_decoder().is_some_and(is_byte_level);
        if let Some(class) = TokenizerClass::choose(classes, &files.config, &files.tokenizer_config, byte_level) {
            for (name, part) in class.parts(&files.tokenizer_config)? {
                replace_part(&mut inner, &name, &part).map_err(|cause| format!("its class's `{name}`: {cause}"))?;
            }
        }
        add_configured_tokens(&mut inner, files).map_err(|error| error.to_string())?;
        inner.with_padding(None).with_truncation(None).map_err(|error| error.to_string())?;
        let vocabulary = inner.get_vocab(true);
        let size = vocabulary.values().max().map_or(0, |&last| last as usize + 1);
        if size == 0 || size > 2 * vocabulary.len() + 4096 {
            return Err(format!("its {} tokens have ids up to {size}", vocabulary.len()));
        }
        let mut bytes = vec![Box::<[u8]>::default(); size];
        for (token, id) in vocabulary {
            bytes[id as usize] = if byte_level { byte_level_bytes(&token) } else { word_piece_bytes(&token) }.into();
        }
        let (mut controls, mut spellings) = (HashSet::new(), Vec::new());
        for (id, token) in inner.get_added_tokens_decoder() {
            if let Some(printed) = bytes.get_mut(id as usize) {
                *printed = token.content.as_bytes().into();
            }
            if token.special {
                controls.insert(id);
            }
            let is_infill = definitions.infill.iter().any(|tokens| tokens.all().any(|known| *known == token.content));
            if token.special || is_barred(&token.content) || is_infill {
                spellings.push(token.content);
            }
        }
        let end_tokens = end_tokens(&inner, files, &controls);
        let spaced_word = bytes.iter().position(|word| word.len() > 1 && word[0] == b' ');
        let decoded = spaced_word.and_then(|id| inner.decode(&[id as u32], false).ok());
        let strips_first_space = spaced_word.zip(decoded).is_some_and(|(id, text)| text.as_bytes() == &bytes[id][1..]);
        Ok(Tokenizer { inner, bytes, controls, shield: Shield::new(spellings), end_tokens, strips_first_space })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling)
    }

    /// The id of a token that is found in a text before the text is split into words.
    pub(crate) fn added_id(&self, spelling: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(spelling).copied()
    }

    pub(crate) fn added_spellings(&self) -> impl Iterator<Item = &str> {
        self.inner.get_added_vocabulary().get_vocab().keys().map(String::as_str)
    }

    /// The token that a tag is, or else the added token that it starts with.
    pub(crate) fn first_of_tag(&self, tag: &str) -> Option<u32> {
        self.id(tag).or_else(|| tag.char_indices().find_map(|(at, _)| self.added_id(&tag[..at])))
    }

    /// The tokens that the tokenizer puts before every text.
    pub(crate) fn leading_tokens(&self) -> Result<Vec<u32>, String> {
        let (mut framed, bare) = (self.encode("a", true)?, self.encode("a", false)?);
        framed.truncate(framed.iter().position(|token| Some(token) == bare.first()).unwrap_or(0));
        Ok(framed)
    }

    /// A model's padding rows have ids but print nothing.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.bytes.get(id as usize).map_or(&[], |bytes| bytes)
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.controls.contains(&id)
    }

    pub(crate) fn control_tokens(&self) -> impl Iterator<Item = (&str, u32)> {
        let spelled = self.controls.iter().filter_map(|&id| Some((str::from_utf8(self.bytes(id)).ok()?, id)));
        spelled.filter(|(spelling, _)| !spelling.is_empty())
    }

    /// Makes those of these tokens that exist end a turn.
    pub(crate) fn add_end_tokens(&mut self, spellings: &[String]) {
        let found = spellings.iter().filter_map(|spelling| self.added_id(spelling));
        self.end_tokens.extend(Vec::from_iter(found.filter(|token| !self.end_tokens.contains(token))));
    }

    /// The spelling of a control token, if text can be cut before it without changing any token.
    pub(crate) fn separator(&self, id: u32) -> Option<&str> {
        let token = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id)?;
        (token.special && !token.lstrip && !token.single_word && !token.normalized).then_some(&token.content)
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String, String> {
        self.inner.decode(ids, false).map_err(|error| error.to_string())
    }

    /// Encodes raw text, in which a control token's spelling is that token.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, String> {
        let encoding = self.inner.encode_fast(text, add_special_tokens).map_err(|error| error.to_string())?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Encodes a rendered template, removing the shield's marks once the control tokens have been found.
    pub(crate) fn encode_shielded(&self, text: &str) -> Result<Vec<u32>, String> {
        let encode = || {
            let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
            pieces.normalize(|piece| {
                if piece.get().contains(shield::MARKS) {
                    shield::RESTORE.iter().try_for_each(|(mark, original)| piece.replace(*mark, original))?;
                }
                Ok(())
            })?;
            if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::None)
        };
        Ok(encode().map_err(|error| error.to_string())?.get_ids().to_vec())
    }
}

/// Some tokenizers leave their control tokens unmarked, so that decoding keeps them. Their bars give them away.
fn is_barred(spelling: &str) -> bool {
    let frames = [["<|", ">"], ["<", "|>"], ["<｜", ">"], ["<", "｜>"], ["｜", "｜"]];
    frames.iter().any(|[open, close]| spelling.starts_with(open) && spelling.ends_with(close))
}

fn replace_part(tokenizer: &mut tokenizers::Tokenizer, name: &str, part: &Value) -> tokenizers::Result<()> {
    // The library's readers borrow their strings, so they need the JSON as text.
    let json = part.to_string();
    match name {
        "normalizer" => tokenizer.with_normalizer(serde_json::from_str::<Option<NormalizerWrapper>>(&json)?)?,
        "pre_tokenizer" => tokenizer.with_pre_tokenizer(serde_json::from_str::<Option<PreTokenizerWrapper>>(&json)?),
        "decoder" => tokenizer.with_decoder(serde_json::from_str::<Option<DecoderWrapper>>(&json)?),
        _ => return Err("expected normalizer, pre_tokenizer or decoder".into()),
    };
    Ok(())
}

/// transformers also adds the tokens that only `tokenizer_config.json` lists, and prefers that file's flags.
fn add_configured_tokens(tokenizer: &mut tokenizers::Tokenizer, files: &TextFiles) -> tokenizers::Result<()> {
    let listed = files.tokenizer_config["added_tokens_decoder"].as_object().into_iter().flatten();
    let read = |(id, token): (&String, &Value)| Some((id.parse().ok()?, AddedToken::deserialize(token).ok()?));
    let listed: BTreeMap<u32, AddedToken> = listed.filter_map(read).collect();
    let known = tokenizer.get_added_tokens_decoder();
    tokenizer.add_tokens(listed.into_iter().filter(|(id, token)| known.get(id) != Some(token)).map(|entry| entry.1))?;
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let is_plain = |spelling: &String| !added.contains_key(spelling) && tokenizer.token_to_id(spelling).is_some();
    let plain = Vec::from_iter(files.special_tokens().into_iter().map(|(_, spelling)| spelling).filter(is_plain));
    tokenizer.add_special_tokens(plain.into_iter().map(|spelling| AddedToken::from(spelling, true)))?;
    Ok(())
}

/// The tokenizer's end token, and those of `generation_config.json`. The ids in `config.json` are often left over from
/// another vocabulary, so they count only where that file has none, and an ordinary token only as a last resort.
fn end_tokens(tokenizer: &tokenizers::Tokenizer, files: &TextFiles, controls: &HashSet<u32>) -> Vec<u32> {
    let ids = |file: &Value| {
        let listed = &file["eos_token_id"];
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        Vec::from_iter(listed.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()))
    };
    let spelling = files.special_tokens().into_iter().find(|(name, _)| name == "eos_token");
    let own = spelling.and_then(|(_, spelling)| tokenizer.token_to_id(&spelling));
    let mut tokens = ids(&files.generation_config);
    if tokens.is_empty() {
        tokens = [ids(&files.config), ids(&files.config["text_config"])].concat();
        tokens.retain(|token| own.is_none() || controls.contains(token));
    }
    tokens.extend(own.filter(|own| !tokens.contains(own)));
    tokens
}

fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::ByteLevel(_) => true,
        DecoderWrapper::Sequence(sequence) => sequence.get_decoders().iter().any(is_byte_level),
        _ => false,
    }
}

/// A byte-level vocabulary spells printable bytes as themselves, and numbers the others upwards from U+0100.
fn byte_level_bytes(token: &str) -> Vec<u8> {
    let byte = |character| match u32::from(character) {
        code @ 0..=0xFF => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121) as u8 + 0x7F),
        0x143 => Some(0xAD),
        _ => None,
    };
    token.chars().map(byte).collect::<Option<_>>().unwrap_or_else(|| token.into())
}

/// Other vocabularies spell a space as U+2581, and a lone byte as `<0xNN>`.
fn word_piece_bytes(token: &str) -> Vec<u8> {
    let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => vec![byte],
        None => token.replace('\u{2581}', " ").into(),
    }
}
