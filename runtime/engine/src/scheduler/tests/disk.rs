//! The prefix cache on disk. The mock's logits expose any page or snapshot that comes back wrong.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::*;

const AMPLE: u64 = 1 << 20;

fn open(dir: &Path, max_bytes: u64, identity: &str, mock: Mock) -> Engine {
    let disk = DiskCache { folder: CacheFolder::open(dir, max_bytes).unwrap(), model_identity: identity.into() };
    Engine::start_with_disk(Box::new(mock), SchedulerOptions::default(), Some(disk))
}

fn recurrent() -> Mock {
    Mock::new(2, 16, 128, true)
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(fs::read_dir(dir.join("prefixes-v1")).unwrap().map(|file| file.unwrap().path()));
    files.sort();
    files
}

fn bytes(dir: &Path) -> u64 {
    files(dir).iter().map(|file| file.metadata().unwrap().len()).sum()
}

/// Checks the reply, and returns how much of the prompt was cached.
fn cached(engine: &Engine, prompt: &[u32]) -> usize {
    let (tokens, finish) = run(engine, reusing(prompt, 3)).unwrap();
    assert_eq!(tokens, expected(prompt, 3, SamplingParams::GREEDY));
    finish.cached_tokens
}

#[test]
fn conversation_resumes_after_a_restart_of_the_same_model_only() {
    for (has_fixed_state, resumed) in [(true, 93), (false, 100)] {
        let (dir, mock) = (tempfile::tempdir().unwrap(), || Mock::new(2, 16, 64, has_fixed_state));
        let restart = |identity| open(dir.path(), AMPLE, identity, mock());
        assert_eq!(cached(&restart("a"), &prompt(1, 101)), 0);
        assert_eq!(cached(&restart("b"), &prompt(1, 101)), 0);
        let engine = restart("a");
        assert_eq!(cached(&engine, &prompt(1, 101)), resumed);
        assert_eq!((engine.stats().disk_tokens, engine.stats().disk_bytes), (resumed as u64, bytes(dir.path())));
        assert_eq!(cached(&engine, &prompt(2, 101)), 0);
    }
}

#[test]
fn long_gain_is_saved_while_serving_and_a_short_one_at_the_end() {
    let dir = tempfile::tempdir().unwrap();
    let ends = || files(dir.path()).iter().filter(|file| file.extension().is_some_and(|kind| kind == "end")).count();
    let (engine, started) = (open(dir.path(), AMPLE, "", recurrent()), Instant::now());
    // Its snapshots are at 192 and 202 tokens, and the next request's at 92 and 102.
    cached(&engine, &prompt(1, 200));
    cached(&engine, &prompt(2, 100));
    while ends() < 2 {
        assert!(started.elapsed() < PATIENCE);
        std::thread::yield_now();
    }
    assert!(files(dir.path()).iter().all(|file| !file.file_name().unwrap().to_str().unwrap().starts_with("202-")));
    drop(engine);
    assert_eq!(ends(), 4);
}

#[test]
fn damaged_files_are_misses_and_are_saved_again() {
    let mut resumed = 0;
    for seed in 0..60 {
        let mut picks = (0..).map(|at| random_bits(seed, at) as usize);
        let mut pick = |below: usize| picks.next().unwrap() % below;
        let (dir, max_bytes) = (tempfile::tempdir().unwrap(), [AMPLE, 2500][pick(2)]);
        for _ in 0..4 {
            let mut mock = Mock::new(1 + pick(3), 1 + pick(20), 30 + pick(20), seed % 2 == 0);
            mock.spill_pages = pick(40);
            let engine = open(dir.path(), max_bytes, "", mock);
            (0..4).for_each(|_| _ = cached(&engine, &prompt(pick(2) as u64, 40 + pick(70))));
            resumed += engine.stats().disk_tokens;
            drop(engine);
            assert!(bytes(dir.path()) <= max_bytes, "seed {seed}");
            let all = files(dir.path());
            let (file, other) = (&all[pick(all.len())], &all[pick(all.len())]);
            let mut content = fs::read(file).unwrap();
            let at = pick(content.len());
            match pick(4) {
                0 => content[at] ^= 1 << pick(8),
                1 => content.truncate(at),
                2 => content = fs::read(other).unwrap(),
                _ => fs::write(file.with_file_name("unfinished"), &content[..at]).unwrap(),
            }
            fs::write(file, content).unwrap();
        }
        // Damage shows only when a file is read. So one run saves the prefix, and up to four more each mend a file.
        let turn = || cached(&open(dir.path(), max_bytes, "", Mock::new(1, 16, 64, seed % 2 == 0)), &prompt(0, 61));
        assert!((0..6).any(|_| turn() >= 53), "seed {seed}");
    }
    assert!(resumed > 0);
}

#[test]
fn least_recently_used_conversation_gives_way_across_restarts() {
    let dir = tempfile::tempdir().unwrap();
    let turn = |max_bytes, seed| cached(&open(dir.path(), max_bytes, "", recurrent()), &prompt(seed, 100));
    assert_eq!([1, 2, 1].map(|seed| turn(AMPLE, seed)), [0, 0, 92]);
    let two = bytes(dir.path());
    assert_eq!([3, 1, 3, 2].map(|seed| turn(two, seed)), [0, 92, 92, 0]);
    // A conversation that can never fit displaces nothing.
    cached(&open(dir.path(), two, "", recurrent()), &prompt(4, 250));
    assert_eq!([3, 2].map(|seed| turn(two, seed)), [92, 92]);
}

#[test]
fn folder_that_cannot_be_written_fails_no_request() {
    let dir = tempfile::tempdir().unwrap();
    let engine = open(dir.path(), AMPLE, "", recurrent());
    fs::remove_dir(dir.path().join("prefixes-v1")).unwrap();
    assert_eq!([1, 1].map(|seed| cached(&engine, &prompt(seed, 100))), [0, 92]);
    engine.shutdown();
    assert_eq!((engine.health(), engine.stats().disk_bytes), (Health::Stopped, 0));
}

#[test]
fn folder_is_private_and_locked_and_other_files_stay() {
    let dir = tempfile::tempdir().unwrap();
    let own = dir.path().join("prefixes-v1");
    fs::create_dir(&own).unwrap();
    let engine = open(dir.path(), AMPLE, "", recurrent());
    assert!(CacheFolder::open(dir.path(), AMPLE).err().unwrap().0.contains("another server is using it"));
    cached(&engine, &prompt(1, 100));
    drop(engine);
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&own), mode(&files(dir.path())[0])), (0o700, 0o600));
    fs::write(own.join("1-notes.page"), "mine").unwrap();
    CacheFolder::open(dir.path(), 1).unwrap();
    assert!(files(dir.path()).len() > 1, "a start that fails must lose nothing");
    drop(open(dir.path(), 1, "", recurrent()));
    assert_eq!(files(dir.path()), [own.join("1-notes.page")]);
}

/// The name and the bytes were made with Python's `hashlib` and `zlib`.
#[test]
fn files_of_version_1_are_read() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("prefixes-v1")).unwrap();
    let digest = "5c084b9b29ea06901114cdc0f719a897d2c4e1a043e6c6670a75199878dc31c1";
    let content = format!("53494e5445524b5601000000efd405af{digest}01000000020000000300000004000000");
    fs::write(dir.path().join(format!("prefixes-v1/4-{digest}.page")), hex::decode(content).unwrap()).unwrap();
    assert_eq!(cached(&open(dir.path(), AMPLE, "a", Mock::new(1, 16, 64, false)), &[1, 2, 3, 4, 5]), 4);
}

#[test]
fn deleted_folder_stays_deleted_and_the_error_says_so() {
    let dir = tempfile::tempdir().unwrap();
    let folder = CacheFolder::open(dir.path(), AMPLE).unwrap();
    fs::remove_dir(folder.path()).unwrap();
    let name = crate::disk_cache::entry::Chain::new([0; 32], vec![1], 1).page(0);
    let error = folder.write(name, &[], std::time::SystemTime::now()).unwrap_err();
    assert!(error.to_string().contains("only a restart") && !folder.path().exists(), "{error}");
}

#[test]
fn reading_ahead_takes_the_latest_conversation_first_and_keeps_to_its_limit() {
    let dir = tempfile::tempdir().unwrap();
    cached(&open(dir.path(), AMPLE, "", recurrent()), &prompt(1, 200));
    let (older, older_bytes) = (files(dir.path()), bytes(dir.path()));
    cached(&open(dir.path(), AMPLE, "", recurrent()), &prompt(2, 100));
    let mut newest = CacheFolder::open(dir.path(), AMPLE).unwrap().newest(bytes(dir.path()) - older_bytes);
    newest.sort();
    assert_eq!(newest, Vec::from_iter(files(dir.path()).into_iter().filter(|file| !older.contains(file))));
}
