//! Opening files, and reading the JSON ones within a size limit.

use std::borrow::Cow;
use std::fmt;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::marker::PhantomData;
use std::path::Path;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;

use crate::error::{Error, Result};

const MAX_CONFIG_BYTES: u64 = 64 << 20;
/// The limit for a tokenizer or a template.
pub(crate) const MAX_TEXT_BYTES: u64 = 256 << 20;
pub(crate) const LFS_MAGIC: &[u8] = b"version https://git-lfs";
pub(crate) const LFS_ADVICE: &str = "this is a Git LFS pointer, not the file itself; run `git lfs pull`";

/// Reads a JSON object such as `config.json`, or gives `None` if there is no such file. A byte-order mark is allowed,
/// and so are the bare words that Python writes for floats that are not finite.
pub fn read_json(path: &Path) -> Result<Option<Value>> {
    if !is_present(path) {
        return Ok(None);
    }
    match serde_json::from_slice(&strict_json(read_text(path, MAX_CONFIG_BYTES)?)) {
        Ok(mut object @ Value::Object(_)) => {
            object.as_object_mut().into_iter().flatten().for_each(|(_, value)| untag_floats(value));
            Ok(Some(object))
        }
        Ok(_) => Err(Error::at(path, "expected a JSON object")),
        Err(cause) => Err(Error::at(path, format!("invalid JSON: {cause}"))),
    }
}

/// transformers 5 writes a float that is not finite as `{"__float__": "Infinity"}`. It gets the bare word's value.
fn untag_floats(value: &mut Value) {
    match value.get("__float__").and_then(Value::as_str) {
        Some("Infinity") => *value = 1e308.into(),
        Some("-Infinity") => *value = (-1e308).into(),
        Some("NaN") => *value = "NaN".into(),
        _ => match value {
            Value::Array(items) => items.iter_mut().for_each(untag_floats),
            Value::Object(fields) => fields.values_mut().for_each(untag_floats),
            _ => {}
        },
    }
}

/// Replaces Python's bare `Infinity` and `NaN`, which JSON cannot spell. The first becomes a number that is infinite as
/// an `f32`. The second becomes a string, so that whatever needs a number there refuses it.
pub(crate) fn strict_json(text: Vec<u8>) -> Vec<u8> {
    let (mut strict, mut copied, mut at, mut in_string) = (Vec::new(), 0, 0, false);
    while let Some(&byte) = text.get(at) {
        let (word, replacement) = match byte {
            b'I' if !in_string => ("Infinity", "1e308"),
            b'N' if !in_string => ("NaN", "\"NaN\""),
            _ => {
                in_string ^= byte == b'"';
                at += 1 + usize::from(byte == b'\\');
                continue;
            }
        };
        if text[at..].starts_with(word.as_bytes()) {
            strict.extend(text[copied..at].iter().chain(replacement.as_bytes()));
            copied = at + word.len();
        }
        at = copied.max(at + 1);
    }
    if copied == 0 { text } else { [&strict, &text[copied..]].concat() }
}

/// A broken link counts as present, so that opening it is what reports it.
pub(crate) fn is_present(path: &Path) -> bool {
    !fs::symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

/// Opens a file and gives its length. Pipes and devices are refused, because opening one can block for ever.
pub(crate) fn open_regular(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => Error::at(path, "the file is missing"),
        _ => Error::at(path, cause),
    })?;
    if !metadata.is_file() {
        return Err(Error::at(path, "not a regular file"));
    }
    Ok((File::open(path).map_err(|cause| Error::at(path, cause))?, metadata.len()))
}

/// The error for a headerless file that should have `expected` bytes.
pub(crate) fn wrong_length(path: &Path, mut file: &File, found: u64, expected: u64) -> Error {
    let mut start = [0; LFS_MAGIC.len()];
    match file.read_exact(&mut start) {
        Ok(()) if start == LFS_MAGIC => Error::at(path, LFS_ADVICE),
        _ if found < expected => Error::at(path, format!("cut short at {found} of {expected} bytes")),
        _ => Error::at(path, format!("{found} bytes, where the index says {expected}")),
    }
}

pub(crate) fn read_text(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let (file, length) = open_regular(path)?;
    if length > max_bytes {
        return Err(Error::at(path, format!("{length} bytes is over the limit of {} MiB", max_bytes >> 20)));
    }
    let mut text = Vec::with_capacity(length as usize);
    file.take(length).read_to_end(&mut text).map_err(|cause| Error::at(path, cause))?;
    if text.starts_with(LFS_MAGIC) {
        return Err(Error::at(path, LFS_ADVICE));
    }
    if let [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] = text[..] {
        return Err(Error::at(path, "it is in UTF-16; save it as UTF-8"));
    }
    if text.starts_with("\u{feff}".as_bytes()) {
        text.drain(..3);
    }
    Ok(text)
}

/// A JSON string, borrowed from the file unless it has escapes.
#[derive(Deserialize)]
pub(crate) struct Str<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The entries of a JSON object in order, repeated keys included, without `__metadata__`.
pub(crate) struct Entries<'a, V>(pub Vec<(Cow<'a, str>, V)>);

impl<'de: 'a, 'a, V: Deserialize<'de>> Deserialize<'de> for Entries<'a, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        struct Collect<'a, V>(PhantomData<(&'a (), V)>);

        impl<'de: 'a, 'a, V: Deserialize<'de>> Visitor<'de> for Collect<'a, V> {
            type Value = Entries<'a, V>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("an object keyed by tensor name")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> std::result::Result<Self::Value, M::Error> {
                let mut entries = Vec::new();
                while let Some(Str(key)) = map.next_key()? {
                    if key == "__metadata__" {
                        map.next_value::<serde::de::IgnoredAny>()?;
                        continue;
                    }
                    let value = map
                        .next_value()
                        .map_err(|cause| serde::de::Error::custom(format!("tensor {key:?}: {cause}")))?;
                    entries.push((key, value));
                }
                Ok(Entries(entries))
            }
        }

        deserializer.deserialize_map(Collect(PhantomData))
    }
}
