//! Listing and removing what downloads have left in the cache.

use super::gguf::repository;
use super::*;

fn cache(mock: &Mock) -> HubCache {
    HubCache { folder: mock.settings.cache.clone() }
}

fn listed(mock: &Mock) -> Vec<String> {
    cache(mock).list().unwrap().iter().map(|model| format!("{} {}", model.id, model.holds.name())).collect()
}

#[test]
fn removing_a_revision_keeps_the_blobs_that_another_uses() {
    let mock = Mock::start();
    let old = mock.download().unwrap();
    mock.upload(CONFIG_FILE, "{ }");
    mock.change(|state| state.commit = Some(NEXT_COMMIT));
    mock.assert_downloads();
    assert_eq!(listed(&mock), ["owner/name safetensors".into(), format!("owner/name@{COMMIT} safetensors")]);

    assert_eq!(cache(&mock).remove("owner/name").unwrap(), 3);
    assert_eq!(fs::read(old.join(SHARD)).unwrap(), shard_bytes());
    let refusal = cache(&mock).remove("owner/name").unwrap_err().0;
    assert!(refusal.contains(COMMIT) && refusal.contains("--all"), "{refusal}");
    assert!(cache(&mock).remove(&format!("owner/name@{COMMIT}")).unwrap() > 10_000);
    assert!(!mock.settings.cache.join("models--owner--name").exists());
    assert!(cache(&mock).remove("owner/name").unwrap_err().0.contains("sinter list"));
}

#[test]
fn removing_a_quantisation_keeps_the_others_and_their_tower() {
    let mock = repository(&[("m-UD-Q4_K_M.gguf", 900), ("m-Q8_0.gguf", 1000), ("mmproj-F16.gguf", 100)]);
    mock.download_id("owner/name:Q4_K_M").unwrap();
    let kept = mock.download_id("owner/name:Q8_0").unwrap();
    assert_eq!(listed(&mock), ["owner/name:Q8_0 gguf", "owner/name:UD-Q4_K_M gguf"]);
    for vague in ["owner/name", "owner/name:Q4_K_M", "owner/name:m", "owner/name:F16", "owner/name@other:Q8_0"] {
        assert!(cache(&mock).remove(vague).unwrap_err().0.contains("owner/name:UD-Q4_K_M"), "{vague}");
    }
    assert!(cache(&mock).remove_repository("owner/name:Q8_0").is_err());
    assert_eq!(cache(&mock).remove("owner/name:ud-q4_k_m").unwrap(), 900);
    assert!(kept.is_file() && kept.with_file_name("mmproj-F16.gguf").is_file());
    assert_eq!(cache(&mock).remove("owner/name:Q8_0").unwrap(), 1100);
    assert_eq!(listed(&mock), [""; 0]);
}

#[test]
fn nothing_outside_the_named_model_is_removed() {
    let (mock, elsewhere) = (Mock::start(), TempDir::new().unwrap());
    let (folder, outside) = (mock.download().unwrap(), elsewhere.path().join("mine"));
    let root = mock.settings.cache.join("models--owner--name");
    fs::write(&outside, "mine").unwrap();
    std::os::unix::fs::symlink(&outside, folder.join("linked")).unwrap();
    std::os::unix::fs::symlink(elsewhere.path(), folder.join("linked folder")).unwrap();
    let twin = mock.settings.cache.join("models--owner--twin/snapshots/abc");
    fs::create_dir_all(&twin).unwrap();
    std::os::unix::fs::symlink(folder.join(SHARD).canonicalize().unwrap(), twin.join("shard")).unwrap();
    fs::write(root.join("blobs/next.incomplete"), "half").unwrap();
    fs::write(root.join("refs/v1"), COMMIT).unwrap();

    for name in ["owner/name", "owner/name@v1"] {
        assert!(cache(&mock).remove(name).unwrap_err().0.contains("main and v1 are one commit"));
    }
    for name in ["..", "owner/..", "owner/name@..", "owner/name/../twin", "", elsewhere.path().to_str().unwrap()] {
        assert!(cache(&mock).remove(name).is_err() && cache(&mock).remove_repository(name).is_err(), "{name}");
    }
    let lock = fs::File::create(mock.settings.cache.join(".locks/models--owner--name/next.lock")).unwrap();
    lock.lock().unwrap();
    assert!(cache(&mock).remove_repository("owner/name").unwrap_err().0.contains("a download into it is running"));
    drop(lock);

    cache(&mock).remove(&format!("owner/name@{COMMIT}")).unwrap();
    assert_eq!(listed(&mock), ["owner/name:leftovers leftovers", "owner/twin@abc incomplete"]);
    assert_eq!(cache(&mock).remove_repository("owner/name").unwrap(), 4);
    assert_eq!(fs::read(twin.join("shard")).unwrap(), shard_bytes());
    assert_eq!(fs::read_to_string(outside).unwrap(), "mine");
}

#[test]
fn a_file_in_the_shared_store_goes_with_its_last_repository() {
    let mock = Mock::start();
    let (blob, store) =
        (mock.download().unwrap().join(SHARD).canonicalize().unwrap(), cache(&mock).folder.join("blobs"));
    let (shared, twin) = (store.join("ab/abcd"), cache(&mock).folder.join("models--owner--twin/blobs"));
    [&store.join("ab"), &twin].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(store.join(".huggingface-shared-blobs"), "1\n").unwrap();
    fs::rename(&blob, &shared).unwrap();
    for link in [blob, twin.join("etag")] {
        std::os::unix::fs::symlink("../../blobs/ab/abcd", link).unwrap();
    }
    assert_eq!(listed(&mock), ["owner/name safetensors", "owner/twin:leftovers leftovers"]);
    cache(&mock).remove("owner/name").unwrap();
    assert_eq!((listed(&mock), shared.exists()), (vec!["owner/twin:leftovers leftovers".into()], true));
    assert_eq!(cache(&mock).remove_repository("owner/twin").unwrap(), shard_bytes().len() as u64);
    assert_eq!((listed(&mock), shared.exists()), (vec![], false));
}

#[test]
fn every_row_of_the_list_removes_itself_alone() {
    for row in 0..2 {
        let mock = Mock::start();
        mock.download().unwrap();
        fs::write(mock.settings.cache.join("models--owner--name/blobs/next.incomplete"), "half").unwrap();
        let (mut rows, models) = (listed(&mock), cache(&mock).list().unwrap());
        assert_eq!(cache(&mock).remove(&models[row].id).unwrap(), models[row].bytes);
        rows.remove(row);
        assert_eq!(listed(&mock), rows);
    }
}

#[test]
fn a_tag_means_in_the_cache_what_it_does_on_the_hub() {
    let mut mock = repository(&[("m-UD-Q4_K_M.gguf", 900), ("m-Q4_K_M.gguf", 1000)]);
    let held = mock.download_id("owner/name:UD-Q4_K_M").unwrap();
    assert_eq!(listed(&mock), ["owner/name:UD-Q4_K_M gguf"]);
    mock.settings.offline = true;
    assert!(mock.download_id("owner/name:Q4_K_M").is_err() && cache(&mock).remove("owner/name:Q4_K_M").is_err());
    assert_eq!(mock.download_id("owner/name:UD-Q4_K_M").unwrap(), held);
    assert_eq!(cache(&mock).remove("owner/name:UD-Q4_K_M").unwrap(), 900);
    assert!(!mock.settings.cache.join("models--owner--name").exists());
}

#[test]
fn a_copy_in_another_revision_is_named_and_kept() {
    let mock = repository(&[("m-Q4_K_M.gguf", 900), ("m-Q8_0.gguf", 1000)]);
    let old = mock.download_id("owner/name:Q4_K_M").unwrap();
    mock.change(|state| state.commit = Some(NEXT_COMMIT));
    mock.download_id("owner/name:Q4_K_M").unwrap();
    assert_eq!(cache(&mock).remove("owner/name:Q4_K_M").unwrap(), 0);
    assert_eq!(cache(&mock).other_copies("owner/name:Q4_K_M").unwrap(), [format!("owner/name@{COMMIT}:Q4_K_M")]);
    assert!(old.is_file());
}
