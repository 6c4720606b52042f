//! Finding and checking the files of a checkpoint.

use std::fs;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use sinter_checkpoint::{Checkpoint, Error, read_json};
use tempfile::TempDir;

const INDEX: &str = "model.safetensors.index.json";
const A: &str = r#""a": {"dtype": "U16", "shape": [2], "data_offsets": [1, 5]}"#;
const B: &str = r#""b": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}"#;
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n";

fn file(entries: &[&str]) -> Vec<u8> {
    let header = format!("{{{}}}  ", entries.join(", "));
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[10, 11, 12, 13, 14]].concat()
}

fn index(entries: &str) -> Vec<u8> {
    format!(r#"{{"metadata": {{"total_size": 1}}, "weight_map": {{{entries}}}}}"#).into()
}

fn folder(files: &[(&str, Vec<u8>)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (name, bytes) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    dir
}

fn contents(files: &[(&str, Vec<u8>)]) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let dir = folder(files);
    let checkpoint = Checkpoint::open(dir.path())?;
    Ok(checkpoint
        .tensors()
        .iter()
        .map(|tensor| (tensor.name.clone(), checkpoint.read_whole(tensor).unwrap()))
        .collect())
}

#[track_caller]
fn assert_refused(files: &[(&str, Vec<u8>)], naming: &[&str]) {
    let error = contents(files).unwrap_err().0;
    assert!(naming.iter().all(|word| error.contains(word)), "expected {naming:?} in: {error}");
}

#[test]
fn each_way_of_listing_files_finds_the_same_tensors() {
    let expected = [("b".to_owned(), vec![10]), ("a".to_owned(), vec![11, 12, 13, 14])];
    let indexed = [
        (INDEX, ["\u{feff}".as_bytes(), &index(r#""a": "sub dir/\u00e9", "b": "one""#)].concat()),
        ("one", file(&[A, B])),
        ("sub dir/é", file(&[A])),
        ("model.safetensors", vec![]),
    ];
    assert_eq!(contents(&indexed).unwrap(), expected);
    let single = [("model.safetensors", file(&[r#""__metadata__": null"#, A, B])), ("other.safetensors", vec![])];
    assert_eq!(contents(&single).unwrap(), expected);
    assert_eq!(contents(&[("1.safetensors", file(&[B])), ("2.safetensors", file(&[A]))]).unwrap(), expected);
}

#[test]
fn stale_index_gives_way_to_the_files_that_are_there() {
    let names = |files: &[(&str, Vec<u8>)]| Vec::from_iter(contents(files).unwrap().into_iter().map(|tensor| tensor.0));
    let part = |number: u32, count: u32| &*format!("model-{number:05}-of-{count:05}.safetensors").leak();
    let stale = (INDEX, index(&format!(r#""a": "{}", "b": "{}""#, part(1, 3), part(2, 3))));
    assert_eq!(names(&[stale.clone(), ("model.safetensors", file(&[A, B]))]), ["b", "a"]);
    assert_eq!(names(&[stale.clone(), ("requantised.safetensors", file(&[A, B]))]), ["b", "a"]);
    let (first, second, leftover) = ((part(1, 2), file(&[A])), (part(2, 2), file(&[B])), (part(1, 3), file(&[A])));
    assert_eq!(names(&[stale.clone(), first.clone(), second.clone(), leftover.clone()]), ["a", "b"]);
    // A download that stopped halfway is not a stale index.
    assert_refused(&[stale.clone(), leftover], &[part(2, 3), "missing"]);
    assert_refused(&[stale, first.clone()], &["missing"]);

    let swapped = (INDEX, index(&format!(r#""b": "{}", "a": "{}", "gone": "{0}""#, part(1, 2), part(2, 2))));
    assert_eq!(names(&[swapped, first, second]), ["a", "b"]);
    let (weight, scale) = (A.replacen("\"a\"", "\"m.weight\"", 1), B.replacen("\"b\"", "\"m.scale\"", 1));
    let quantised = ("one", file(&[&weight, &scale]));
    assert_eq!(names(&[(INDEX, index(r#""m.weight": "one""#)), quantised]), ["m.scale", "m.weight"]);
    let kept = r#""c": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}"#;
    let (old, new) = (("one", file(&[&weight, &scale, kept])), ("two", file(&[&weight])));
    assert_eq!(names(&[(INDEX, index(r#""m.weight": "two", "c": "one""#)), old, new]), ["c", "m.weight"]);
}

#[test]
fn json_may_hold_the_floats_that_transformers_tags() {
    let config = r#"{"text": {"limit": [0.0, {"__float__": "Infinity"}]}, "loss": {"__float__": "NaN"}}"#;
    let json = read_json(&folder(&[("config.json", config.into())]).path().join("config.json")).unwrap().unwrap();
    assert_eq!(json["text"]["limit"][1].as_f64().unwrap() as f32, f32::INFINITY);
    assert_eq!(json["loss"], "NaN");
}

#[test]
fn json_may_hold_the_floats_that_python_writes() {
    let config = r#"{"limit": [-Infinity, Infinity], "loss": NaN, "NaN \" Infinity": "\\", "end": NaN}"#;
    let index = r#"{"metadata": {"total_size": NaN}, "weight_map": {"a": "one"}}"#;
    let files = [("config.json", config.into()), (INDEX, index.into()), ("one", file(&[A]))];
    let json = read_json(&folder(&files).path().join("config.json")).unwrap().unwrap();
    assert_eq!([0, 1].map(|end| json["limit"][end].as_f64().unwrap() as f32), [f32::NEG_INFINITY, f32::INFINITY]);
    assert_eq!([&json["loss"], &json["NaN \" Infinity"], &json["end"]], ["NaN", "\\", "NaN"]);
    assert_eq!(contents(&files).unwrap().len(), 1);
}

#[test]
fn empty_tensor_overlaps_nothing() {
    let empty = r#""e": {"dtype": "U32", "shape": [0], "data_offsets": [3, 3]}"#;
    assert_eq!(contents(&[("model.safetensors", file(&[A, empty]))]).unwrap()[1], ("e".to_owned(), vec![]));
}

#[test]
fn reads_stay_inside_their_tensor() {
    let dir = folder(&[("model.safetensors", file(&[A, B]))]);
    let (checkpoint, mut bytes) = (Checkpoint::open(dir.path()).unwrap(), [0; 2]);
    checkpoint.read(&checkpoint.tensors()[1], 1, &mut bytes).unwrap();
    assert_eq!(bytes, [12, 13]);
    assert!(checkpoint.read(&checkpoint.tensors()[0], 0, &mut bytes).is_err());
    fs::write(dir.path().join("model.safetensors"), b"").unwrap();
    assert!(checkpoint.read_whole(&checkpoint.tensors()[1]).unwrap_err().0.contains("\"a\""));
}

#[test]
fn damaged_header_names_the_file_and_the_cause() {
    let whole = file(&[A, B]);
    let changed = |from: &str, to: &str| file(&[&A.replace(from, to), B]);
    for (bytes, cause) in [
        (vec![1, 0], "too short"),
        (whole[..20].to_vec(), "cut short"),
        (whole[..whole.len() - 1].to_vec(), "\"a\" ends 1 bytes past the end"),
        (LFS_POINTER.to_vec(), "git lfs pull"),
        (changed("}", ""), "invalid header"),
        (file(&[B, B]), "\"b\" twice"),
        (changed("U16", "U17"), "\"a\": unknown variant `U17`"),
        (changed("[1, 5]", "[5, 1]"), "before its start"),
        (changed("[2]", "[3]"), "not the size"),
        (changed("[2]", "[9223372036854775809, 2]"), "not the size"),
        (changed("[1, 5]", "[0, 4]"), "overlap"),
    ] {
        assert_refused(&[("model.safetensors", bytes)], &["model.safetensors", cause]);
    }
}

#[test]
fn damaged_listing_names_the_file_and_the_cause() {
    let indexed = |entries: &str| [(INDEX, index(entries)), ("one", file(&[A]))];
    for path in ["/one", "../one", "x/../one", "C:\\\\one", "..\\\\one", ""] {
        assert_refused(&indexed(&format!(r#""a": "{path}""#)), &[INDEX, "not a relative path"]);
    }
    assert_refused(&indexed(r#""a": "one", "b": "two""#), &["two", "missing"]);
    assert_refused(&indexed(r#""a": "one", "a": "one""#), &[INDEX, "twice"]);
    assert_refused(&indexed(r#""a": 1"#), &[INDEX, "invalid index"]);
    assert_refused(&indexed(r#""a": ".""#), &["not a regular file"]);
    assert_refused(&[(INDEX, LFS_POINTER.to_vec())], &[INDEX, "git lfs pull"]);
    assert_refused(&[("1.safetensors", file(&[A])), ("2.safetensors", file(&[A]))], &["\"a\"", "1.safe", "2.safe"]);
    assert_refused(&[("pytorch_model.bin", vec![])], &["no weights"]);
}

#[test]
fn config_is_an_object_of_bounded_depth() {
    let dir = folder(&[("list", b"[]".to_vec()), ("deep", "{\"a\":".repeat(100_000).into())]);
    assert_eq!(read_json(&dir.path().join("absent")).unwrap(), None);
    assert!(read_json(&dir.path().join("list")).unwrap_err().0.contains("object"));
    assert!(read_json(&dir.path().join("deep")).unwrap_err().0.contains("recursion limit"));
}

proptest! {
    #![proptest_config(Config { cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// `contents` also reads every tensor of whatever opens.
    #[test]
    fn mutated_files_open_whole_or_are_refused(
        changes in prop::collection::vec((any::<Index>(), any::<Index>(), select(&b"0123459-,:[]{}\"\\ab.\0\xff"[..])), 1..4),
    ) {
        let mut files = [(INDEX, index(r#""a": "one", "b": "one""#)), ("one", file(&[A, B]))];
        for (which, at, byte) in changes {
            *at.get_mut(&mut which.get_mut(&mut files).1) = byte;
        }
        let _ = contents(&files);
    }

    #[test]
    fn extreme_sizes_open_whole_or_are_refused(
        sizes in prop::collection::vec(select(&[0, 1, 2, 4, 5, 1 << 32, 1 << 61, 1 << 63, u64::MAX][..]), 2..6),
    ) {
        let entry = format!(r#""a": {{"dtype": "U16", "shape": {:?}, "data_offsets": {:?}}}"#, &sizes[2..], &sizes[..2]);
        let _ = contents(&[("model.safetensors", file(&[&entry]))]);
    }
}
