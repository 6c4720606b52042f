//! Saves prefixes from the prefix cache to disk, and resumes requests from there.
//!
//! Saving must cost the running requests next to nothing. The engine's thread only copies state out, a batch at a time
//! and for a small share of its time, and another thread writes the batch.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::mpsc::sync_channel;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use super::prefix_cache::PrefixCache;
use super::prefix_tree::Key;
use crate::disk_cache::entry::{Chain, Digest, HEADER_BYTES, Name, digest};
use crate::{CacheFolder, DiskCache, EngineError, StateCopies, StoreSize};

/// A snapshot is about 100 MB in large models, so saving every one would wear out an SSD. A prefix is saved at once if
/// the disk lacks this many of its tokens, or an eighth of them.
const WORTHWHILE_TOKENS: usize = 4096;
const WORTHWHILE_SHARE: usize = 8;
/// The latest of the other prefixes are saved after this long without a request, and at the end.
const DEFERRAL: Duration = Duration::from_secs(30);
const MAX_DEFERRED: usize = 8;
const MAX_QUEUED: usize = 128;
/// While requests run, a copy is followed by a rest that is this many times as long.
const REST_FACTOR: u32 = 150;
/// An agent's next request follows its last so soon that a shorter pause does not count as idle.
const IDLE_AFTER: Duration = Duration::from_millis(200);
const BATCH_BYTES: usize = 16 << 20;
const WRITER_POLL: Duration = Duration::from_millis(2);
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// An NVMe drive needs several reads in flight to reach its rate.
const READERS: usize = 8;
/// At the start, the system's cache gets this much of the newest files, or a quarter of the available memory.
const READ_AHEAD_BYTES: u64 = 4 << 30;

struct Prefix {
    chain: Chain,
    /// The shorter prefixes that its conversation may return to, whose ends count as used.
    branches: Vec<usize>,
    /// Whether it is saved however little the disk lacks of it.
    is_forced: bool,
}

/// The prefix that is being saved.
struct Saving {
    chain: Chain,
    /// The first page that has not been handed to the writer.
    next_page: usize,
    /// All its files get this one time of use, so that they are evicted from the last to the first.
    used: SystemTime,
}

/// A file's name and its parts.
type Entry = (Name, Vec<Vec<u8>>);

pub(super) struct Persistence {
    folder: CacheFolder,
    model: Digest,
    size: StoreSize,
    page_tokens: usize,
    saving: Option<Saving>,
    queued: VecDeque<Prefix>,
    deferred: VecDeque<Prefix>,
    writer: Option<JoinHandle<io::Result<()>>>,
    rest_until: Instant,
    /// When writing may be tried again after a failure.
    retry_at: Instant,
    has_warned_of_size: bool,
}

impl Persistence {
    pub fn new(disk: DiskCache, layout: &str, size: StoreSize, page_tokens: usize) -> Persistence {
        let sizes = format!("{} {} {page_tokens}", size.page_bytes, size.snapshot_bytes);
        disk.folder.shrink_to(disk.folder.max_bytes());
        read_ahead(&disk.folder);
        Persistence {
            model: digest(&[disk.model_identity.as_bytes(), layout.as_bytes(), sizes.as_bytes()]),
            folder: disk.folder,
            size,
            page_tokens,
            saving: None,
            queued: VecDeque::new(),
            deferred: VecDeque::new(),
            writer: None,
            rest_until: Instant::now(),
            retry_at: Instant::now(),
            has_warned_of_size: false,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.folder.bytes()
    }

    /// The sizes of the partly filled page and the snapshot that end a prefix. Either may be 0.
    fn end_bytes(&self, tokens: usize) -> [usize; 2] {
        [if tokens.is_multiple_of(self.page_tokens) { 0 } else { self.size.page_bytes }, self.size.snapshot_bytes]
    }

    /// The length of the longest prefix that the disk can resume.
    fn longest(&self, chain: &Chain) -> usize {
        let pages = chain.pages(chain.keys.len()).take_while(|&name| self.folder.contains(name)).count();
        let lengths = self.folder.end_lengths(chain.keys.len().min((pages + 1) * self.page_tokens - 1));
        let end = lengths.into_iter().find(|&tokens| self.folder.contains(chain.end(tokens))).unwrap_or(0);
        if self.size.snapshot_bytes == 0 { end.max(pages * self.page_tokens) } else { end }
    }

    /// Takes a sequence that holds `held` of `keys` in `pages` as far as the disk can, and returns that length.
    pub fn resume(
        &self,
        state: &mut dyn StateCopies,
        sequence: usize,
        pages: &[u32],
        keys: &[Key],
        held: usize,
    ) -> Result<usize, EngineError> {
        let chain = Chain::new(self.model, keys.to_vec(), self.page_tokens);
        // A damaged file is forgotten as it is read, so each try is shorter than the last. The pages that a try has
        // written are right for `keys`, and its snapshot comes last, so it leaves the first `held` tokens intact.
        loop {
            let tokens = self.longest(&chain);
            if tokens <= held {
                return Ok(held);
            }
            if self.load(state, sequence, pages, &chain, held..tokens)? {
                self.folder.touch([chain.end(tokens)], SystemTime::now());
                return Ok(tokens);
            }
        }
    }

    /// Returns whether every file was sound.
    fn load(
        &self,
        state: &mut dyn StateCopies,
        sequence: usize,
        pages: &[u32],
        chain: &Chain,
        tokens: Range<usize>,
    ) -> Result<bool, EngineError> {
        let (folder, page_bytes, end_bytes) = (&self.folder, self.size.page_bytes, self.end_bytes(tokens.end));
        let (first, whole) = (tokens.start / self.page_tokens, tokens.end / self.page_tokens);
        let no_thread = |error| EngineError(format!("cannot start a thread: {error}"));
        thread::scope(|scope| {
            let read_end = || match end_bytes {
                [0, 0] => Some(vec![Vec::new(); 2]),
                _ => folder.read(chain.end(tokens.end), &end_bytes),
            };
            let end = thread::Builder::new().spawn_scoped(scope, read_end).map_err(no_thread)?;
            let (sender, arrivals) = sync_channel(READERS);
            for start in (first..whole).take(READERS) {
                let (sender, mut own) = (sender.clone(), (start..whole).step_by(READERS));
                let read = move || own.all(|at| sender.send((at, folder.read(chain.page(at), &[page_bytes]))).is_ok());
                thread::Builder::new().spawn_scoped(scope, read).map_err(no_thread)?;
            }
            drop(sender);
            for (index, parts) in arrivals {
                let Some(parts) = parts else { return Ok(false) };
                state.write_page(pages[index], &parts[0])?;
            }
            let end = end.join().unwrap_or_else(|panic| resume_unwind(panic));
            let Some([page, snapshot]) = end.as_deref() else { return Ok(false) };
            if !page.is_empty() {
                state.write_page(pages[whole], page)?;
            }
            state.restore(sequence, snapshot).map(|()| true)
        })
    }

    /// Notes a prefix that the prefix cache has just taken, from a request with these snapshot points.
    pub fn offer(&mut self, keys: Vec<Key>, points: &[usize]) {
        let branches = points.iter().copied().filter(|&point| point < keys.len()).collect();
        let chain = Chain::new(self.model, keys, self.page_tokens);
        self.queued.push_back(Prefix { chain, branches, is_forced: false });
        self.queued.drain(..self.queued.len().saturating_sub(MAX_QUEUED));
    }

    fn has_work(&self) -> bool {
        self.writer.is_some() || self.saving.is_some() || !self.queued.is_empty()
    }

    /// When `save_some` should next be called, if there is anything to save.
    pub fn due(&self, idle_since: Option<Instant>) -> Option<Instant> {
        let due = if self.writer.as_ref().is_some_and(|writer| !writer.is_finished()) {
            Instant::now() + WRITER_POLL
        } else if self.has_work() {
            idle_since.map_or(self.rest_until, |since| self.rest_until.min(since + IDLE_AFTER))
        } else {
            idle_since.filter(|_| !self.deferred.is_empty())? + DEFERRAL
        };
        Some(due.max(self.retry_at))
    }

    /// Hands the writer its next batch. Returns false if the last one could not be written.
    pub fn save_some(&mut self, cache: &PrefixCache, state: &mut dyn StateCopies) -> Result<bool, EngineError> {
        let started = Instant::now();
        if !self.has_work() {
            self.queued.extend(self.deferred.drain(..).map(|prefix| Prefix { is_forced: true, ..prefix }));
        }
        let written = self.writer.take().map(|writer| writer.join().unwrap_or_else(|panic| resume_unwind(panic)));
        if let Some(Err(cause)) = written {
            self.pause(&cause);
            return Ok(false);
        }
        if let Some(saving) = self.saving.take() {
            let (folder, used) = (self.folder.clone(), saving.used);
            let entries = self.copy_batch(cache, state, saving)?;
            self.start_writer(move || entries.iter().try_for_each(|(name, parts)| folder.write(*name, parts, used)));
        } else if let Some(prefix) = self.queued.pop_front() {
            self.consider(prefix);
        }
        self.rest_until = Instant::now() + started.elapsed() * REST_FACTOR;
        Ok(true)
    }

    /// Saves all that is left, unless the disk fails.
    pub fn flush(&mut self, cache: &PrefixCache, state: &mut dyn StateCopies) -> Result<(), EngineError> {
        while (self.has_work() || !self.deferred.is_empty()) && self.save_some(cache, state)? {}
        Ok(())
    }

    /// Starts to save a prefix, or defers it. Either way, what the disk has of it counts as used.
    fn consider(&mut self, Prefix { chain, branches, is_forced }: Prefix) {
        let (tokens, on_disk, used) = (chain.keys.len(), self.longest(&chain), SystemTime::now());
        let (folder, pages) = (self.folder.clone(), Vec::from_iter(chain.pages(tokens)));
        let ends = Vec::from_iter(branches.iter().chain(&[on_disk, tokens]).map(|&length| chain.end(length)));
        self.start_writer(move || {
            // An earlier end must give way before any page of this prefix does.
            folder.touch(ends, used - Duration::from_micros(1));
            folder.touch(pages, used);
            Ok(())
        });
        if on_disk == tokens || !self.fits(tokens) {
            return;
        }
        if is_forced || tokens - on_disk >= WORTHWHILE_TOKENS.min(tokens / WORTHWHILE_SHARE) {
            self.saving = Some(Saving { chain, next_page: 0, used });
        } else {
            self.deferred.push_back(Prefix { chain, branches, is_forced });
            self.deferred.drain(..self.deferred.len().saturating_sub(MAX_DEFERRED));
        }
    }

    fn start_writer(&mut self, work: impl FnOnce() -> io::Result<()> + Send + 'static) {
        match thread::Builder::new().name("prefix cache".into()).spawn(work) {
            Ok(writer) => self.writer = Some(writer),
            Err(cause) => self.pause(&cause),
        }
    }

    fn pause(&mut self, cause: &io::Error) {
        tracing::warn!(
            "cannot save to the prefix cache in {}: {cause}. Requests go on, and saving is tried again in a minute. If \
             the disk is full, free some space, lower --prefix-cache-size, or name another --prefix-cache-dir",
            self.folder.path().display()
        );
        (self.saving, self.retry_at) = (None, Instant::now() + RETRY_AFTER);
    }

    /// Copies the next files that the disk lacks, unless the prefix has left memory by now.
    fn copy_batch(
        &mut self,
        cache: &PrefixCache,
        state: &mut dyn StateCopies,
        saving: Saving,
    ) -> Result<Vec<Entry>, EngineError> {
        let (chain, tokens, mut entries) = (&saving.chain, saving.chain.keys.len(), Vec::new());
        let Some(hit) = cache.find(&chain.keys).0.filter(|hit| hit.tokens == tokens) else { return Ok(entries) };
        let (places, whole) = (cache.places(hit), tokens / self.page_tokens);
        for (index, &place) in places[..whole].iter().enumerate().skip(saving.next_page) {
            if self.folder.contains(chain.page(index)) {
                continue;
            }
            if entries.len() * self.size.page_bytes >= BATCH_BYTES {
                self.saving = Some(Saving { next_page: index, ..saving });
                return Ok(entries);
            }
            entries.push((chain.page(index), vec![cache.read_page(state, place)?]));
        }
        if self.end_bytes(tokens) != [0, 0] && !self.folder.contains(chain.end(tokens)) {
            let page = places.get(whole).map(|&place| cache.read_page(state, place)).transpose()?;
            entries.push((chain.end(tokens), vec![page.unwrap_or_default(), cache.read_snapshot(hit)?]));
        }
        Ok(entries)
    }

    /// A prefix that is larger than the folder would only evict everything else, and then its own pages.
    fn fits(&mut self, tokens: usize) -> bool {
        let pages = tokens / self.page_tokens;
        let bytes = pages * self.size.page_bytes + self.end_bytes(tokens).iter().sum::<usize>();
        let bytes = (bytes + (pages + 1) * HEADER_BYTES) as u64;
        if bytes > self.folder.max_bytes() && !std::mem::replace(&mut self.has_warned_of_size, true) {
            let (needed, limit) = (crate::size(bytes), crate::size(self.folder.max_bytes()));
            tracing::warn!(
                "a prefix of {tokens} tokens is not saved: it takes {needed}, and the cache on disk may have {limit}. \
                 Raise --prefix-cache-size"
            );
        }
        bytes <= self.folder.max_bytes()
    }
}

/// The last conversation is the likeliest to go on, and reading it from disk takes longer than all the rest of a resume.
fn read_ahead(folder: &CacheFolder) {
    let files = folder.newest(READ_AHEAD_BYTES.min(crate::available_host_bytes().unwrap_or(0) / 4));
    for first in 0..READERS.min(files.len()) {
        let own = Vec::from_iter(files[first..].iter().step_by(READERS).cloned());
        let read = |path| _ = File::open(path).and_then(|mut file| io::copy(&mut file, &mut io::sink()));
        _ = thread::Builder::new().name("prefix cache".into()).spawn(move || own.into_iter().for_each(read));
    }
}

impl Drop for Persistence {
    fn drop(&mut self) {
        // The next engine may write to the same folder.
        _ = self.writer.take().map(JoinHandle::join);
    }
}
