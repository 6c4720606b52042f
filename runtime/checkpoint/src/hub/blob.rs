//! Downloads one file, carrying on from wherever an earlier attempt or run stopped.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use sinter_progress::Progress;

use super::client::{Client, Failure, Remote};
use super::{Fetched, make_parent};

/// Attempts in a row that may get no further than the ones before.
const MAX_STALLS: u32 = 4;
const BUFFER_BYTES: usize = 1 << 20;

struct Partial<'a> {
    path: PathBuf,
    file: File,
    bytes: u64,
    digest: Context,
    progress: &'a Progress,
}

/// Leaves the whole file at `blob`. The caller holds the blob's lock.
pub(super) fn fetch(
    client: &Client,
    commit: &str,
    name: &str,
    remote: &Remote,
    blob: &Path,
    progress: &Progress,
) -> Fetched<()> {
    if fs::metadata(blob).is_ok_and(|blob| blob.len() == remote.bytes) {
        progress.skip(remote.bytes);
        return Ok(());
    }
    let path = blob.with_extension("incomplete");
    let mut partial = Partial::open(&path, remote.bytes, progress).map_err(|cause| Failure::disk(&path, cause))?;
    let (mut furthest, mut stalls) = (partial.bytes, 0);
    while partial.bytes < remote.bytes {
        match partial.extend(client, commit, name, remote.bytes) {
            Err(Failure::Passing(_)) if partial.bytes > furthest => (furthest, stalls) = (partial.bytes, 0),
            Err(Failure::Passing(_)) if stalls < MAX_STALLS => {
                std::thread::sleep(client.settings.retry_pause * (1 << stalls));
                stalls += 1;
            }
            Err(Failure::Passing(cause)) => return Err(Failure::Passing(format!("{cause}; run again to resume"))),
            other => other?,
        }
    }
    // The tag of a large file is its SHA-256.
    let digest: String = partial.digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    if remote.etag.len() == digest.len() && !remote.etag.eq_ignore_ascii_case(&digest) {
        fs::remove_file(&path).map_err(|cause| Failure::disk(&path, cause))?;
        return Err(Failure::Final(format!("{name} arrived with the wrong checksum and was deleted; run again")));
    }
    partial.file.sync_all().and_then(|()| fs::rename(&path, blob)).map_err(|cause| Failure::disk(blob, cause))
}

impl<'a> Partial<'a> {
    fn open(path: &Path, whole_bytes: u64, progress: &'a Progress) -> io::Result<Partial<'a>> {
        make_parent(path)?;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        if file.metadata()?.len() > whole_bytes {
            file.set_len(0)?;
        }
        let mut partial = Partial { path: path.into(), file, bytes: 0, digest: Context::new(&SHA256), progress };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let read @ 1.. = partial.file.read(&mut buffer)? {
            partial.count(&buffer[..read]);
            progress.skip(read as u64);
        }
        Ok(partial)
    }

    fn extend(&mut self, client: &Client, commit: &str, name: &str, whole_bytes: u64) -> Fetched<()> {
        let (start, body) = client.open(commit, name, self.bytes)?;
        if start != self.bytes {
            self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(|cause| Failure::disk(&self.path, cause))?;
            self.progress.undo(self.bytes);
            (self.bytes, self.digest) = (0, Context::new(&SHA256));
        }
        let (mut body, mut buffer) = (body.take(whole_bytes - start), vec![0; BUFFER_BYTES]);
        while self.bytes < whole_bytes {
            let read = match body.read(&mut buffer) {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                other => other,
            };
            let read = read.map_err(|cause| Failure::Passing(format!("the download of {name} broke off: {cause}")))?;
            self.file.write_all(&buffer[..read]).map_err(|cause| Failure::disk(&self.path, cause))?;
            self.count(&buffer[..read]);
            self.progress.advance(read as u64);
        }
        Ok(())
    }

    fn count(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
        self.bytes += bytes.len() as u64;
    }
}
