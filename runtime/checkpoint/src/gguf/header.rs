//! Reads the header of one GGUF file: its metadata keys and its tensor records.
//!
//! Every count is held against the bytes that are left before anything is allocated for it.

use std::io::{BufReader, Read};

use std::ops::Range;

use serde_json::{Map, Value};

use crate::json::{LFS_ADVICE, LFS_MAGIC};

const F32_TYPE: u32 = 0;
pub const ARCHITECTURE_KEY: &str = "general.architecture";
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;

const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 18;
/// For all lists together. A vocabulary of 262,144 tokens takes about a million.
const MAX_VALUES: u64 = 1 << 22;
const MAX_NAME_BYTES: u64 = 1024;
const MAX_AXES: u32 = 4;
const MAX_LIST_DEPTH: usize = 4;

type Parsed<T> = Result<T, String>;

pub(super) struct Header {
    pub keys: Map<String, Value>,
    pub records: Vec<Record>,
    pub data_start: u64,
    pub alignment: u64,
}

pub(super) struct Record {
    pub name: String,
    /// The outermost axis comes first here, as in safetensors. The file has it last.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// Counted from the start of the data.
    pub offset: u64,
}

struct Parser<R> {
    reader: BufReader<R>,
    position: u64,
    file_bytes: u64,
    values_left: u64,
}

pub(super) fn read(reader: impl Read, file_bytes: u64) -> Parsed<Header> {
    let (mut parser, tensor_count, key_count) = Parser::start(reader, file_bytes)?;
    let mut keys = Map::new();
    for _ in 0..key_count {
        let (key, value) = parser.entry()?;
        if keys.contains_key(&key) {
            return Err(format!("the header has the key {key:?} twice"));
        }
        keys.insert(key, value);
    }
    let records = (0..tensor_count).map(|_| parser.record()).collect::<Parsed<_>>()?;
    let alignment = keys.get(ALIGNMENT_KEY).map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
    let alignment = alignment.filter(|bytes| bytes.is_power_of_two() && *bytes <= MAX_HEADER_BYTES);
    let alignment = alignment.ok_or_else(|| format!("{ALIGNMENT_KEY} must be a power of two"))?;
    Ok(Header { keys, records, data_start: parser.position.next_multiple_of(alignment), alignment })
}

/// Where the tensors' data starts, and the bytes of the F32 vectors outside the layers. Some of those are constants.
pub(crate) fn outline(reader: impl Read, file_bytes: u64) -> Parsed<(u64, Vec<Range<u64>>)> {
    let Header { records, data_start, .. } = read(reader, file_bytes)?;
    let vector = |record: &Record| {
        let &[count] = &record.shape[..] else { return None };
        let start = data_start.checked_add(record.offset)?;
        let is_in_layer = record.name.contains(|letter: char| letter.is_ascii_digit());
        (record.type_id == F32_TYPE && !is_in_layer)
            .then_some(start..start.checked_add((count as u64).checked_mul(4)?)?)
    };
    Ok((data_start, records.iter().filter_map(vector).collect()))
}

/// Reads only as far as the architecture, which converters write first.
pub(crate) fn read_architecture(reader: impl Read, file_bytes: u64) -> Parsed<String> {
    let (mut parser, _, key_count) = Parser::start(reader, file_bytes)?;
    for _ in 0..key_count {
        if let (key, Value::String(architecture)) = parser.entry()?
            && key == ARCHITECTURE_KEY
        {
            return Ok(architecture);
        }
    }
    Err(format!("the header has no {ARCHITECTURE_KEY}"))
}

/// The shortest decimal that rounds to the float, so that a stored `1e-6` reads as `1e-6` again. JSON has no number
/// for a float that is not finite, so that becomes a string.
pub fn float_value(float: f32) -> Value {
    let text = float.to_string();
    text.parse().ok().and_then(serde_json::Number::from_f64).map_or(Value::String(text), Value::Number)
}

impl<R: Read> Parser<R> {
    /// Reads the fixed fields, and returns the numbers of tensors and of keys.
    fn start(reader: R, file_bytes: u64) -> Parsed<(Parser<R>, u64, u64)> {
        let mut parser = Parser { reader: BufReader::new(reader), position: 0, file_bytes, values_left: MAX_VALUES };
        let start: [u8; 8] = parser.bytes()?;
        match start.split_at(4) {
            _ if LFS_MAGIC.starts_with(&start) => return Err(LFS_ADVICE.into()),
            (b"GGUF", [2 | 3, 0, 0, 0]) => {}
            (b"GGUF", [0, 0, 0, 2 | 3]) => return Err("the file is big-endian; only little-endian GGUF is read".into()),
            (b"GGUF", &[a, b, c, d]) => {
                return Err(format!("GGUF version {} is not read; 2 and 3 are", u32::from_le_bytes([a, b, c, d])));
            }
            _ => return Err("not a GGUF file; expected one, or the folder that holds config.json".into()),
        }
        let (tensors, keys) = (parser.count("tensors", MAX_TENSORS)?, parser.count("keys", MAX_KEYS)?);
        Ok((parser, tensors, keys))
    }

    fn fill(&mut self, out: &mut [u8]) -> Parsed<()> {
        self.position += out.len() as u64;
        if self.position > self.file_bytes {
            return Err(format!("the file is cut short in its header, at {} bytes", self.file_bytes));
        } else if self.position > MAX_HEADER_BYTES {
            return Err(format!("the header is over the limit of {} MiB", MAX_HEADER_BYTES >> 20));
        }
        self.reader.read_exact(out).map_err(|cause| format!("cannot read the header: {cause}"))
    }

    fn bytes<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// Reads a count of things that each take at least a byte.
    fn count(&mut self, what: &str, max: u64) -> Parsed<u64> {
        match u64::from_le_bytes(self.bytes()?) {
            count if count > max => Err(format!("the header claims {count} {what}, over the limit of {max}")),
            count if count > self.file_bytes - self.position => {
                Err(format!("the header claims {count} {what}, but the file is cut short at {} bytes", self.file_bytes))
            }
            count => Ok(count),
        }
    }

    fn text(&mut self, max_bytes: u64) -> Parsed<String> {
        let mut bytes = vec![0; self.count("bytes of text", max_bytes)? as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|invalid| String::from_utf8_lossy(invalid.as_bytes()).into()))
    }

    fn entry(&mut self) -> Parsed<(String, Value)> {
        let key = self.text(MAX_NAME_BYTES)?;
        let value = self.bytes().and_then(|kind| self.value(u32::from_le_bytes(kind), 0));
        value.map_err(|cause| format!("key {key:?}: {cause}")).map(|value| (key, value))
    }

    fn value(&mut self, kind: u32, depth: usize) -> Parsed<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => u32::from_le_bytes(self.bytes()?).into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float_value(f32::from_le_bytes(self.bytes()?)),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text(MAX_HEADER_BYTES)?.into(),
            9 if depth >= MAX_LIST_DEPTH => return Err(format!("lists may nest at most {MAX_LIST_DEPTH} deep")),
            9 => {
                let (kind, count) = (u32::from_le_bytes(self.bytes()?), self.count("values", MAX_VALUES)?);
                let too_many = || format!("the header's lists hold more than {MAX_VALUES} values");
                self.values_left = self.values_left.checked_sub(count).ok_or_else(too_many)?;
                (0..count).map(|_| self.value(kind, depth + 1)).collect::<Parsed<_>>()?
            }
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(format!("{kind} is not a type of value")),
        })
    }

    fn record(&mut self) -> Parsed<Record> {
        let (name, axes) = (self.text(MAX_NAME_BYTES)?, u32::from_le_bytes(self.bytes()?));
        if !(1..=MAX_AXES).contains(&axes) {
            return Err(format!("tensor {name:?} claims {axes} axes; expected 1 to {MAX_AXES}"));
        }
        let sizes = (0..axes).map(|_| Ok(u64::from_le_bytes(self.bytes()?) as usize));
        let shape = sizes.collect::<Parsed<Vec<_>>>()?.into_iter().rev().collect();
        Ok(Record {
            name,
            shape,
            type_id: u32::from_le_bytes(self.bytes()?),
            offset: u64::from_le_bytes(self.bytes()?),
        })
    }
}
