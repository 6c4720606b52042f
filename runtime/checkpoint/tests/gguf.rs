//! Finding, checking and rearranging GGUF files.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;
use sinter_checkpoint::{BlockType, Checkpoint, Dtype, Gguf, GgufType, Memory, Rearrangement, find_gguf};
use tempfile::TempDir;

const BYTES: u32 = 24;
/// Four weights in three bytes.
const BLOCKS: u32 = 7;

/// A tensor's name, its shape with the innermost axis first, its type and its offset.
type Record<'a> = (&'a str, &'a [u64], u32, u64);

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn key(name: &str, kind: u32, value: &[u8]) -> Vec<u8> {
    [&text(name)[..], &kind.to_le_bytes(), value].concat()
}

fn list(kind: u32, count: u64, items: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &count.to_le_bytes(), items].concat()
}

/// Its data is 64 bytes that count from 0.
fn file(keys: &[Vec<u8>], records: &[Record]) -> Vec<u8> {
    let counts = [records.len(), keys.len()].map(|count| (count as u64).to_le_bytes());
    let mut bytes = [&b"GGUF\x03\0\0\0"[..], counts.as_flattened(), &keys.concat()].concat();
    for (name, shape, kind, offset) in records {
        bytes.extend(text(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
        bytes.extend(shape.iter().flat_map(|size| size.to_le_bytes()).chain(kind.to_le_bytes()));
        bytes.extend(offset.to_le_bytes());
    }
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    bytes.into_iter().chain(0..64).collect()
}

fn whole() -> Vec<u8> {
    let names = list(8, 2, &[text("a"), text("é")].concat());
    let keys = [key("eps", 6, &1e-6f32.to_le_bytes()), key("n", 3, &[0xFE, 0xFF]), key("names", 9, &names)];
    file(&keys, &[("plain", &[2, 6], BYTES, 32), ("blocks", &[8, 2], BLOCKS, 0)])
}

fn part(number: u8, count: u8, tensor: &str) -> Vec<u8> {
    let keys =
        [key("split.no", 0, &[number]), key("split.count", 0, &[count]), key("split.tensors.count", 0, &[count])];
    file(&keys, &[(tensor, &[4], BYTES, 32 * u64::from(number))])
}

fn folder(files: &[(&str, Vec<u8>)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (name, bytes) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }
    dir
}

fn open_path(path: &Path) -> Result<Gguf, String> {
    let blocks = GgufType::Blocks(BlockType { id: BLOCKS, name: "three".into(), cols: 4, bytes: 3 });
    let types = [(BYTES, GgufType::Plain(Dtype::U8)), (BLOCKS, blocks)];
    Gguf::open(path, &|id| types.iter().find(|known| known.0 == id).map(|known| known.1.clone())).map_err(|bad| bad.0)
}

/// Opens the first of the files.
fn open(files: &[(&str, Vec<u8>)]) -> Result<Gguf, String> {
    open_path(&folder(files).path().join(files[0].0))
}

fn contents(checkpoint: &Checkpoint) -> Vec<(&str, &[usize], Vec<u8>)> {
    let tensors = checkpoint.tensors().iter();
    tensors.map(|tensor| (&*tensor.name, &*tensor.shape, checkpoint.read_whole(tensor).unwrap())).collect()
}

#[test]
fn keys_and_tensors_are_read() {
    let gguf = open(&[("m.gguf", whole())]).unwrap();
    assert_eq!(json!(gguf.keys), json!({"eps": 1e-6, "n": -2, "names": ["a", "é"]}));
    let expected = [("blocks", &[2, 8][..], Vec::from_iter(0..12)), ("plain", &[6, 2], Vec::from_iter(32..44))];
    assert_eq!(contents(&gguf.checkpoint), expected);
}

#[test]
fn split_set_opens_from_any_part() {
    let mut files = [("m-00001-of-00002.gguf", part(0, 2, "a")), ("m-00002-of-00002.gguf", part(1, 2, "b"))];
    for _ in 0..2 {
        let expected = [("a", &[4][..], vec![0, 1, 2, 3]), ("b", &[4], vec![32, 33, 34, 35])];
        assert_eq!(contents(&open(&files).unwrap().checkpoint), expected);
        files.reverse();
    }
}

#[test]
fn damage_names_the_file_and_the_cause() {
    let patched = |at: usize, bytes: &[u8]| [&whole()[..at], bytes, &whole()[at + bytes.len()..]].concat();
    let tensor = |shape, kind, offset| file(&[], &[("t", shape, kind, offset)]);
    let nested = (0..5).fold(list(0, 0, &[]), |inner, _| list(9, 1, &inner));
    for (bytes, cause) in [
        (vec![], "cut short"),
        (whole()[..70].to_vec(), "cut short"),
        (whole()[..whole().len() - 21].to_vec(), "\"plain\" ends 1 bytes past the end"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
        (patched(0, b"{\"a\""), "not a GGUF file"),
        (patched(4, &[1]), "version 1"),
        (patched(4, &[0, 0, 0, 3]), "big-endian"),
        (patched(8, &[0xFF; 8]), "tensors, over the limit"),
        (patched(16, &[0xFF; 8]), "keys, over the limit"),
        (file(&[key("k", 9, &list(0, 1 << 40, &[]))], &[]), "key \"k\": the header claims 1099511627776 values"),
        (file(&[key("k", 8, &(1u64 << 20).to_le_bytes())], &[]), "bytes of text, but the file is cut short"),
        (file(&[key("k", 9, &nested)], &[]), "nest at most"),
        (file(&[key("k", 13, &[])], &[]), "13 is not a type"),
        (file(&[key("k", 0, &[1]), key("k", 0, &[1])], &[]), "\"k\" twice"),
        (file(&[key("general.alignment", 0, &[0])], &[]), "power of two"),
        (tensor(&[4], 99, 0), "\"t\" has the GGUF type 99"),
        (tensor(&[1; 5], BYTES, 0), "5 axes"),
        (tensor(&[1 << 40, 1 << 40], BYTES, 0), "impossible shape"),
        (tensor(&[4, 0], BYTES, 0), "impossible shape"),
        (tensor(&[6, 2], BLOCKS, 0), "not whole blocks"),
        (tensor(&[4], BYTES, 4), "not a multiple of 32"),
        (tensor(&[4], BYTES, u64::MAX - 31), "past the end"),
        (file(&[], &[("a", &[33], BYTES, 0), ("b", &[1], BYTES, 32)]), "\"a\" and \"b\" overlap"),
        (file(&[], &[("a", &[1], BYTES, 0), ("a", &[1], BYTES, 32)]), "\"a\" is also in"),
        (part(0, 2, "a"), "must end in -00001-of-00002.gguf"),
    ] {
        let error = open(&[("m.gguf", bytes)]).unwrap_err();
        assert!(error.contains("m.gguf: ") && error.contains(cause), "expected {cause:?} in: {error}");
    }
    let first = ("m-00001-of-00002.gguf", part(0, 2, "a"));
    assert!(open(std::slice::from_ref(&first)).unwrap_err().contains("m-00002-of-00002.gguf: the file is missing"));
    let of_another_set = ("m-00002-of-00002.gguf", part(1, 3, "b"));
    assert!(open(&[first, of_another_set]).unwrap_err().contains("m-00002-of-00002.gguf: this is part 2 of 3"));
}

#[test]
fn rearranged_tensors_read_as_the_original_ones() {
    let start = || Rearrangement::new(open(&[("m.gguf", whole())]).unwrap().checkpoint);
    let mut tensors = start();
    tensors.transpose_rows("plain", [1, 3, 2]).unwrap();
    tensors.split("plain", 0, &[("top".into(), 4), ("bottom".into(), 2)]).unwrap();
    tensors.split("blocks", 1, &[("left".into(), 4), ("right".into(), 4)]).unwrap();
    tensors.join(&["right".into(), "left".into()], 1, "swapped").unwrap();
    tensors.add_integers("constant", &[-2]).unwrap();
    let checkpoint = tensors.finish();
    let expected = [
        ("bottom", &[2, 2][..], vec![38, 39, 42, 43]),
        ("constant", &[1], (-2i64).to_le_bytes().into()),
        ("swapped", &[2, 8], vec![3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8]),
        ("top", &[4, 2], vec![32, 33, 36, 37, 40, 41, 34, 35]),
    ];
    assert_eq!(contents(&checkpoint), expected);
    let (top, mut out) = (&checkpoint.tensors()[3], [0; 4]);
    checkpoint.read_scattered(&[(top, 6), (top, 3)], &mut out).unwrap();
    assert_eq!(out, [34, 35, 37, 40]);

    assert!(start().split("blocks", 1, &[("a".into(), 2), ("b".into(), 6)]).unwrap_err().contains("within a block"));
    assert!(start().split("plain", 0, &[("a".into(), 5)]).unwrap_err().contains("does not split into [5]"));
    assert!(start().transpose_rows("plain", [2, 2, 2]).unwrap_err().contains("implies [2, 2, 2] rows"));
    assert!(start().join(&["plain".into(), "blocks".into()], 0, "x").unwrap_err().contains("one type"));
}

#[test]
fn tag_chooses_among_the_models_of_a_folder() {
    let names = ["M-1.5B-Q4_K_M.gguf", "M-1.5B-IQ4_XS.gguf", "M-1.5B-UD-Q4_K_M.gguf", "M-1.5B-UD-Q2_K_XL.gguf"];
    let mut files =
        Vec::from_iter(names.into_iter().zip([100, 90, 110, 50]).map(|(name, bytes)| (name, vec![0; bytes])));
    let parts = ["Q8_0/M-1.5B-Q8_0-00001-of-00002.gguf", "Q8_0/M-1.5B-Q8_0-00002-of-00002.gguf"];
    files.extend(parts.into_iter().chain(["imatrix.gguf"]).map(|name| (name, vec![0; 100])));
    files.push(("mmproj-F16.gguf", vec![0; 5]));
    let (dir, memory) = (folder(&files), || Some(Memory { vram_bytes: Some(96), ram_bytes: 120 }));
    let find = |tag| find_gguf(dir.path(), tag, &memory).map_err(|error| error.0);
    for (tag, file) in
        [("q4_k_m", names[0]), ("UD-Q4_K_M", names[2]), ("Q2_K_XL", names[3]), (names[1], names[1]), ("Q8_0", parts[0])]
    {
        assert_eq!(find(Some(tag)).unwrap().unwrap(), dir.path().join(file));
    }
    assert!(find(Some("Q4_K")).unwrap_err().contains("no quantisation \"Q4_K\""));
    assert!(find(Some("UD")).unwrap_err().contains("several of its files match"));
    let listing = find(None).unwrap_err();
    let expected = [
        "UD-Q2_K_XL 55 B fits in VRAM",
        "IQ4_XS 95 B fits in VRAM",
        "Q4_K_M 105 B fits in RAM, for offloaded experts",
        "UD-Q4_K_M 115 B fits in RAM, for offloaded experts",
        "Q8_0 205 B larger than this machine's memory",
    ];
    let lines = listing.lines().skip(1).take(5).map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
    assert_eq!(Vec::from_iter(lines), expected);

    let copies = ["m_q4_0.gguf", "m_q8_0.gguf", "m_q8_0-00001-of-00002.gguf", "m_q8_0-00002-of-00002.gguf"];
    let both = folder(&copies.map(|name| (name, vec![])));
    for (tag, file) in [("Q4_0", copies[0]), ("Q8_0", copies[1]), (copies[1], copies[1]), (copies[2], copies[2])] {
        assert_eq!(find_gguf(both.path(), Some(tag), &memory).unwrap(), Some(both.path().join(file)));
    }

    let beside_safetensors = folder(&["config.json", "model.safetensors", "m-Q4_0.gguf"].map(|name| (name, vec![])));
    assert_eq!(find_gguf(beside_safetensors.path(), None, &memory).unwrap(), None);
    assert!(find_gguf(beside_safetensors.path(), Some("Q4_0"), &memory).unwrap().is_some());
}

#[test]
fn companions_of_other_models_are_left_alone() {
    let companions = |names: &[&str]| {
        let dir = folder(&Vec::from_iter(names.iter().map(|name| (*name, whole()))));
        let found = open_path(&dir.path().join(names[0])).unwrap().companions();
        Vec::from_iter(found.iter().map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()))
    };
    assert_eq!(
        companions(&["a-Q4_0.gguf", "a-Q8_0.gguf", "mmproj-F16.gguf", "mtp-a-Q8_0.gguf", "mtp-a-Q4_0.gguf"]),
        ["mmproj-F16.gguf", "mtp-a-Q4_0.gguf"]
    );
    assert_eq!(companions(&["Q4_0/a-Q4_0.gguf", "mmproj-model-f16.gguf"]), ["mmproj-model-f16.gguf"]);
    assert_eq!(
        companions(&["a-Q4_0.gguf", "b-Q4_0.gguf", "a.mmproj-f16.gguf", "mtp-b-Q4_0.gguf"]),
        ["a.mmproj-f16.gguf"]
    );
    assert_eq!(companions(&["a-Q4_0.gguf", "b-Q4_0.gguf", "mmproj-F16.gguf"]), [""; 0]);
    for names in [
        ["a-Q8_0/a-Q8_0.gguf", "mmproj-a-f16.gguf"],
        ["q8_0/a-Q8_0.gguf", "mmproj-F16.gguf"],
        ["a-Q8_0.gguf", "a-BF16-mmproj.gguf"],
    ] {
        assert_eq!(companions(&names), [names[1]]);
    }
    for names in [
        &["a-9B/a-9B.gguf", "other/mmproj-F16.gguf"][..],
        &["a-9B-Q8_0/a-9B-Q8_0.gguf", "a-9B-x/a-9B-x-Q8_0.gguf", "a-9B-x/mmproj-F16.gguf"],
        &["a-27B.gguf", "a-9B-mmproj.gguf"],
        &["a-Q8_0.gguf", "a-tuned-mmproj.gguf"],
    ] {
        assert_eq!(companions(names), [""; 0], "{names:?}");
    }
    assert_eq!(companions(&["Q8_0/a-Q8_0.gguf", "mmproj-Q8_0.gguf", "Q8_0/mmproj-F16.gguf"]), ["mmproj-F16.gguf"]);
}

#[test]
fn a_companion_cannot_change_the_model_itself() {
    let with = |name| open(&[("m.gguf", file(&[], &[(name, &[4], BYTES, 0)]))]).unwrap();
    for (name, belongs) in [("blk.2.norm", true), ("table", true), ("blk.1.other", false), ("output.weight", false)] {
        let mut model = with("blk.1.norm");
        assert_eq!(model.add_tensors(with(name)).is_ok(), belongs, "{name}");
        assert_eq!(model.checkpoint.tensors().len(), 1 + usize::from(belongs));
    }
}

proptest! {
    #![proptest_config(Config { cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// `contents` reads every tensor of whatever opens.
    #[test]
    fn mutated_headers_open_whole_or_are_refused(
        changes in prop::collection::vec((any::<Index>(), select(&[0, 1, 2, 4, 7, 8, 9, 24, 32, 0x7F, 0x80, 0xFF][..])), 1..4),
        lost_bytes in select(&[0, 0, 0, 30, 100][..]),
    ) {
        let mut bytes = whole();
        let header_bytes = bytes.len() - 64;
        changes.into_iter().for_each(|(at, byte)| bytes[at.index(header_bytes)] = byte);
        bytes.truncate(bytes.len() - lost_bytes);
        match open(&[("m.gguf", bytes)]) {
            Ok(gguf) => drop(contents(&gguf.checkpoint)),
            Err(error) => prop_assert!(error.contains("m.gguf: "), "{error}"),
        }
    }
}
