//! Writes the `tokenizer.json` that a GGUF file's vocabulary was converted from.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use sinter_ir::{TokenizerKind, TokenizerRules};

// The values of `tokenizer.ggml.token_type`.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
/// SentencePiece spells a space as this.
const SPACE: &str = "\u{2581}";
/// Longer tokens are not searched for merges, since that takes quadratic time.
const MAX_MERGED_BYTES: usize = 256;

type Built<T> = Result<T, String>;

struct Vocabulary<'a> {
    keys: &'a Map<String, Value>,
    tokens: Vec<&'a str>,
    types: Vec<u64>,
    /// The first id of each spelling.
    ids: HashMap<&'a str, usize>,
}

/// The value of `tokenizer.ggml.NAME`, if the file has that key.
fn key<'a, T: Deserialize<'a>>(keys: &'a Map<String, Value>, name: &str) -> Built<Option<T>> {
    let key = format!("tokenizer.ggml.{name}");
    keys.get(&key).map(T::deserialize).transpose().map_err(|_| format!("the key {key} has the wrong type"))
}

fn required<'a, T: Deserialize<'a>>(keys: &'a Map<String, Value>, name: &str) -> Built<T> {
    key(keys, name)?.ok_or_else(|| format!("it has no tokenizer: the key tokenizer.ggml.{name} is missing"))
}

pub(super) fn build(keys: &Map<String, Value>, known: &[TokenizerRules]) -> Built<String> {
    let (model, pre): (&str, &str) = (required(keys, "model")?, key(keys, "pre")?.unwrap_or("default"));
    let rules = known.iter().rfind(|rules| rules.model == model && rules.pre.iter().any(|name| name == pre));
    let rules = rules.ok_or_else(|| {
        let names = known.iter().flat_map(|rules| rules.pre.iter().map(|pre| format!("{}/{pre}", rules.model)));
        format!(
            "unknown tokenizer {:?}; the known ones are {}",
            format!("{model}/{pre}"),
            Vec::from_iter(names).join(", ")
        )
    })?;
    let tokens: Vec<&str> = required(keys, "tokens")?;
    let types = key(keys, "token_type")?.unwrap_or_else(|| vec![NORMAL; tokens.len()]);
    if types.len() != tokens.len() {
        return Err(format!("it has {} tokens, but {} token types", tokens.len(), types.len()));
    }
    let ids = tokens.iter().enumerate().rev().map(|(id, token)| (*token, id)).collect();
    let vocabulary = Vocabulary { keys, tokens, types, ids };
    let mut tokenizer = match rules.kind {
        TokenizerKind::ByteLevel => vocabulary.byte_level(rules)?,
        TokenizerKind::SentencePiece => vocabulary.sentence_piece(vocabulary.merges_by_score()?)?,
        TokenizerKind::MergedPieces => vocabulary.sentence_piece(vocabulary.listed_merges()?)?,
    };
    let distinct = || vocabulary.tokens.iter().enumerate().filter(|(id, token)| vocabulary.ids[**token] == *id);
    let is_added = |id: usize| [UNKNOWN, CONTROL, USER_DEFINED].contains(&vocabulary.types[id]);
    let added = distinct().filter(|(id, token)| is_added(*id) && !token.is_empty()).map(|(id, token)| {
        json!({"id": id, "content": token, "special": vocabulary.types[id] != USER_DEFINED,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    tokenizer["added_tokens"] = added.collect();
    // Added tokens take their ids from this table too. The converter's padding after the last token is left out.
    let end = vocabulary.tokens.iter().enumerate().rposition(|(id, token)| *token != format!("[PAD{id}]"));
    let entries =
        distinct().take_while(|(id, _)| Some(*id) <= end).map(|(id, token)| (token.to_string(), Value::from(id)));
    tokenizer["model"]["vocab"] = entries.collect();
    tokenizer["post_processor"] = vocabulary.post_processor(rules)?;
    tokenizer["version"] = "1.0".into();
    Ok(tokenizer.to_string())
}

impl Vocabulary<'_> {
    /// The token that the key `tokenizer.ggml.NAME_token_id` names.
    fn named(&self, name: &str) -> Built<Option<(usize, &str)>> {
        let token = |id: usize| {
            Ok((id, *self.tokens.get(id).ok_or(format!("its {name} token, {id}, is outside the vocabulary"))?))
        };
        key(self.keys, &format!("{name}_token_id"))?.map(token).transpose()
    }

    fn listed_merges(&self) -> Built<Vec<(&str, &str)>> {
        let merges = required::<Vec<&str>>(self.keys, "merges")?.into_iter().map(|merge| {
            let pair = merge
                .split_once(' ')
                .filter(|(a, b)| [*a, *b, &[*a, *b].concat()].iter().all(|part| self.ids.contains_key(part)));
            pair.ok_or_else(|| format!("the merge {merge:?} is not two tokens that make a third"))
        });
        merges.collect()
    }

    fn byte_level(&self, rules: &TokenizerRules) -> Built<Value> {
        let merges = self.listed_merges()?;
        let split =
            |regex| json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let steps = Vec::from_iter(rules.splits.iter().map(split).chain([bytes.clone()]));
        Ok(json!({
            "normalizer": key(self.keys, "normalizer.nfc")?.unwrap_or(rules.nfc).then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes,
            "model": {"type": "BPE", "ignore_merges": rules.ignore_merges, "merges": merges},
        }))
    }

    /// Any two tokens that spell a third may merge, and those that spell a token of a higher score merge first.
    fn merges_by_score(&self) -> Built<Vec<(&str, &str)>> {
        let scores: Vec<f64> = required(self.keys, "scores")?;
        if scores.len() != self.tokens.len() {
            return Err(format!("it has {} tokens, but {} scores", self.tokens.len(), scores.len()));
        }
        let mut ranked = Vec::from_iter((0..scores.len()).filter(|&id| self.types[id] == NORMAL));
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let is_piece = |part: &str| self.ids.get(part).is_some_and(|&id| self.types[id] == NORMAL);
        let tokens = ranked.into_iter().map(|id| self.tokens[id]).filter(|token| token.len() <= MAX_MERGED_BYTES);
        let cuts = tokens.flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
        Ok(cuts.filter(|(a, b)| is_piece(a) && is_piece(b)).collect())
    }

    fn sentence_piece(&self, merges: Vec<(&str, &str)>) -> Built<Value> {
        let adds_space = key(self.keys, "add_space_prefix")?.unwrap_or(true);
        let mut decoders = vec![
            json!({"type": "Replace", "pattern": {"String": SPACE}, "content": " "}),
            json!({"type": "ByteFallback"}),
            json!({"type": "Fuse"}),
        ];
        decoders.extend(adds_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
        let prepend_scheme = if adds_space { "always" } else { "never" };
        let unknown = self.named("unknown")?.map(|token| token.1);
        Ok(json!({
            "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme, "split": false},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "unk_token": unknown, "fuse_unk": true, "byte_fallback": true, "merges": merges},
        }))
    }

    /// Puts the BOS and EOS tokens around a plain text, where the file asks for them.
    fn post_processor(&self, rules: &TokenizerRules) -> Built<Value> {
        let (mut template, mut special_tokens) = (vec![json!({"Sequence": {"id": "A", "type_id": 0}})], Map::new());
        for (name, default, is_first) in [("bos", rules.add_bos, true), ("eos", false, false)] {
            if key(self.keys, &format!("add_{name}_token"))?.unwrap_or(default)
                && let Some((id, token)) = self.named(name)?
            {
                let at = if is_first { 0 } else { template.len() };
                template.insert(at, json!({"SpecialToken": {"id": token, "type_id": 0}}));
                special_tokens.insert(token.into(), json!({"id": token, "ids": [id], "tokens": [token]}));
            }
        }
        Ok(match special_tokens.is_empty() {
            true => Value::Null,
            false => {
                json!({"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": special_tokens})
            }
        })
    }
}
