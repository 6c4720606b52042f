//! Downloads of one quantisation from a repository of GGUF files.

use super::*;

const PARTS: [&str; 2] = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];

/// A header with only an architecture, and then filler.
fn gguf(architecture: &str, bytes: usize) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let start = [&b"GGUF\x03\0\0\0"[..], &0u64.to_le_bytes(), &1u64.to_le_bytes()].concat();
    let mut file = [start, text("general.architecture"), vec![8, 0, 0, 0], text(architecture)].concat();
    file.resize(bytes, 1);
    file
}

pub fn repository(files: &[(&str, usize)]) -> Mock {
    let mock = Mock::start();
    mock.change(|state| state.files.clear());
    files.iter().for_each(|&(name, bytes)| mock.upload(name, gguf("loom", bytes)));
    mock
}

#[test]
fn tag_downloads_that_quantisation_and_its_companions_alone_and_once() {
    let mut mock = repository(&[
        ("m-Q4_K_M.gguf", 900),
        (PARTS[0], 1000),
        (PARTS[1], 1001),
        ("mmproj-F16.gguf", 100),
        ("mmproj-F32.gguf", 200),
    ]);
    let first = mock.download_id("owner/name:Q8_0").unwrap();
    let folder = mock.settings.cache.join("models--owner--name/snapshots").join(COMMIT);
    assert_eq!(first, folder.join(PARTS[0]));
    let held = [PARTS[1], "mmproj-F16.gguf", "mmproj-F32.gguf", "m-Q4_K_M.gguf"].map(|name| folder.join(name).exists());
    assert_eq!(held, [true, true, false, false]);
    assert_eq!(mock.download_id("owner/name:q8_0").unwrap(), first);
    assert_eq!(mock.sent("store", "host"), []);

    fs::write(folder.join(PARTS[1]), gguf("loom", 500)).unwrap();
    mock.download_id("owner/name:Q8_0").unwrap();
    assert_eq!(fs::read(folder.join(PARTS[1])).unwrap(), gguf("loom", 1001));

    mock.change(|state| state.status = Some(503));
    assert_eq!(mock.download_id("owner/name:Q8_0").unwrap(), first);
    mock.settings.offline = true;
    assert_eq!(mock.download_id("owner/name:Q8_0").unwrap(), first);
    assert!(mock.download_id("owner/name:Q4_K_M").unwrap_err().0.contains("HF_HUB_OFFLINE"));
}

#[test]
fn a_quantisation_stays_usable_offline_after_another_of_a_later_commit() {
    let mut mock = repository(&[("m-Q4_K_M.gguf", 900), ("m-Q8_0.gguf", 1000)]);
    let first = mock.download_id("owner/name:Q4_K_M").unwrap();
    mock.change(|state| state.commit = Some(NEXT_COMMIT));
    mock.download_id("owner/name:Q8_0").unwrap();
    mock.change(|state| state.status = Some(503));
    assert_eq!(mock.download_id("owner/name:Q4_K_M").unwrap(), first);
    mock.settings.offline = true;
    assert_eq!(mock.download_id("owner/name:Q4_K_M").unwrap(), first);
    assert!(mock.download_id(&format!("owner/name@{NEXT_COMMIT}:Q4_K_M")).is_err());
}

#[test]
fn several_quantisations_and_no_tag_give_a_list() {
    let mock = repository(&[("m-Q4_K_M.gguf", 900), (PARTS[0], 1024), (PARTS[1], 1024)]);
    for has_config in [false, true] {
        if has_config {
            mock.upload(CONFIG_FILE, r#"{"model_type": "abacus"}"#);
        }
        let error = Vec::from_iter(mock.download().unwrap_err().0.split_whitespace()).join(" ");
        let list = "as in owner/name:Q4_K_M Q4_K_M 900 B fits in RAM Q8_0 2.00 KiB larger than this machine's memory";
        assert!(error.contains(list), "{error}");
        assert_eq!(mock.sent("store", "host"), []);
    }
}

#[test]
fn only_model_needs_no_tag() {
    let mock = repository(&[("m.gguf", 900)]);
    mock.upload(CONFIG_FILE, "{}");
    assert_eq!(fs::read(mock.download().unwrap()).unwrap(), gguf("loom", 900));
}

#[test]
fn unknown_architecture_or_missing_part_is_refused_before_the_download() {
    let mock = repository(&[(PARTS[0], 1000)]);
    mock.assert_fails(&format!("the hub lacks {}", PARTS[1]));
    mock.upload(PARTS[0], gguf("abacus", 1000));
    mock.upload(PARTS[1], gguf("abacus", 1000));
    mock.assert_fails("unknown architecture");
    assert!(!mock.settings.cache.join("models--owner--name/blobs").exists());
}
