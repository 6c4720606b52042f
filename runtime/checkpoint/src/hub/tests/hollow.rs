//! Downloads of headers alone.

use super::gguf::repository;
use super::*;

fn headers(mock: &mut Mock, id: &str, folder: &TempDir) -> Result<PathBuf> {
    mock.settings.hollow_cache = Some(folder.path().into());
    let path = mock.download_id(id);
    mock.settings.hollow_cache = None;
    path
}

fn ranges(mock: &Mock) -> Vec<String> {
    mock.sent("store GET", "range").into_iter().map(Option::unwrap_or_default).collect()
}

#[test]
fn only_the_header_and_the_constants_are_fetched_and_never_into_the_shared_cache() {
    let (mut mock, folder) = (Mock::start(), TempDir::new().unwrap());
    let header = br#"{"w":{"dtype":"U8","shape":[1000],"data_offsets":[0,1000]},"k":{"dtype":"I64","shape":[2],"data_offsets":[1000,1016]}}"#;
    let file = |weight: u8| [&(header.len() as u64).to_le_bytes()[..], header, &[weight; 1000], &[7; 16]].concat();
    mock.upload(SHARD, file(1));
    let hollow = headers(&mut mock, "owner/name", &folder).unwrap();
    assert_eq!(fs::read(hollow.join(SHARD)).unwrap(), file(0));
    let end = 8 + header.len();
    let wanted = ["bytes=0-7".into(), format!("bytes=8-{}", end - 1), format!("bytes={}-{}", end + 1000, end + 1015)];
    assert_eq!(ranges(&mock), wanted);
    assert!(!mock.settings.cache.exists());
    assert_eq!(headers(&mut mock, "owner/name", &folder).unwrap(), hollow);
    assert_eq!(ranges(&mock), [""; 0]);

    let real = mock.download().unwrap();
    assert_eq!(fs::read(real.join(SHARD)).unwrap(), file(1));
    assert_eq!(headers(&mut mock, "owner/name", &folder).unwrap(), real);
}

#[test]
fn a_gguf_header_is_fetched_in_pieces_and_no_weight_is_kept() {
    let (mut mock, folder) = (repository(&[]), TempDir::new().unwrap());
    let text = |text: &[u8]| [&(text.len() as u64).to_le_bytes(), text].concat();
    let entry = |key: &str, value: &[u8]| [text(key.as_bytes()), vec![8, 0, 0, 0], text(value)].concat();
    let start = [&b"GGUF\x03\0\0\0"[..], &0u64.to_le_bytes(), &2u64.to_le_bytes()].concat();
    let mut header = [start, entry("general.architecture", b"loom"), entry("long", &[b'x'; 100_000])].concat();
    header.resize(header.len().next_multiple_of(32), 0);
    mock.upload("m-Q8_0.gguf", [&header[..], &[1; 1 << 20]].concat());
    let hollow = headers(&mut mock, "owner/name:Q8_0", &folder).unwrap();
    assert!(fs::read(hollow).unwrap() == [&header[..], &[0; 1 << 20]].concat());
    // The first request reads the architecture, and hangs up.
    assert_eq!(ranges(&mock)[1..], ["bytes=0-65535", "bytes=65536-131071"]);
}

#[test]
fn a_hub_without_ranges_and_a_damaged_header_are_refused() {
    let (mut mock, folder) = (Mock::start(), TempDir::new().unwrap());
    mock.change(|state| state.ignores_ranges = true);
    assert!(headers(&mut mock, "owner/name", &folder).unwrap_err().0.contains("takes no range requests"));
    mock.change(|state| state.ignores_ranges = false);
    mock.upload(SHARD, [255; 100]);
    assert!(headers(&mut mock, "owner/name", &folder).unwrap_err().0.contains("cut short or not safetensors"));
}

#[test]
fn a_gguf_copy_keeps_the_divisors_of_rope() {
    let (mut mock, folder) = (repository(&[]), TempDir::new().unwrap());
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let vector = |name, offset: u64| {
        [text(name), vec![1, 0, 0, 0], 8u64.to_le_bytes().into(), vec![0; 4], offset.to_le_bytes().into()].concat()
    };
    let start = [&b"GGUF\x03\0\0\0"[..], &2u64.to_le_bytes(), &1u64.to_le_bytes()].concat();
    let key = [text("general.architecture"), vec![8, 0, 0, 0], text("loom")].concat();
    let mut header = [start, key, vector("rope_freqs.weight", 0), vector("blk.0.norm.weight", 32)].concat();
    header.resize(header.len().next_multiple_of(32), 0);
    mock.upload("m.gguf", [&header[..], &[1; 64]].concat());
    let hollow = headers(&mut mock, "owner/name:m", &folder).unwrap();
    assert_eq!(fs::read(hollow).unwrap(), [&header[..], &[1; 32], &[0; 32]].concat());
}
