//! One file of the cache: a whole page, or the end of a prefix, which is its partly filled page and its snapshot.
//!
//! A file's name is a hash of the model and of every token up to there, so conversations share the pages that they
//! have in common. `docs/prefix-cache.md` has the format.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use ring::digest::{Context, SHA256};

pub const FORMAT_VERSION: u32 = 1;
const MAGIC: &[u8; 8] = b"SINTERKV";
pub const HEADER_BYTES: usize = 48;

pub type Digest = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Page,
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub kind: Kind,
    /// The length of the prefix that ends in this file.
    pub tokens: usize,
    pub digest: Digest,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let extension = if self.kind == Kind::Page { "page" } else { "end" };
        write!(f, "{}-{}.{extension}", self.tokens, hex::encode(self.digest))
    }
}

impl Name {
    pub fn parse(text: &str) -> Option<Name> {
        let (tokens, rest) = text.split_once('-')?;
        let (digest, extension) = rest.split_once('.')?;
        let kind = if extension == "page" { Kind::Page } else { Kind::End };
        let name = Name { kind, tokens: tokens.parse().ok()?, digest: hex::FromHex::from_hex(digest).ok()? };
        (name.to_string() == text).then_some(name)
    }
}

pub fn digest(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_le_bytes());
        context.update(part);
    }
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// The names of the files that would hold a sequence, or any prefix of it.
pub struct Chain {
    pub keys: Vec<u64>,
    /// The digest at the start of each page. The first stands for the model.
    starts: Vec<Digest>,
    page_tokens: usize,
}

impl Chain {
    pub fn new(model: Digest, keys: Vec<u64>, page_tokens: usize) -> Chain {
        let mut starts = vec![model];
        for page in keys.chunks_exact(page_tokens) {
            starts.push(digest(&[b"page", &starts[starts.len() - 1], bytemuck::cast_slice(page)]));
        }
        Chain { keys, starts, page_tokens }
    }

    pub fn page(&self, index: usize) -> Name {
        Name { kind: Kind::Page, tokens: (index + 1) * self.page_tokens, digest: self.starts[index + 1] }
    }

    /// The whole pages among the first `tokens`.
    pub fn pages(&self, tokens: usize) -> impl Iterator<Item = Name> {
        (0..tokens / self.page_tokens).map(|index| self.page(index))
    }

    pub fn end(&self, tokens: usize) -> Name {
        let whole = tokens / self.page_tokens;
        let rest = bytemuck::cast_slice(&self.keys[whole * self.page_tokens..tokens]);
        Name { kind: Kind::End, tokens, digest: digest(&[b"end", &self.starts[whole], rest]) }
    }
}

fn header(name: Name, parts: &[Vec<u8>]) -> Vec<u8> {
    let mut checksum = crc32fast::Hasher::new();
    parts.iter().for_each(|part| checksum.update(part));
    [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), &checksum.finalize().to_le_bytes(), &name.digest].concat()
}

/// Writes a new file that only its owner can read. It is not synced, as the checksum exposes what a power cut spoils.
pub fn write(path: &Path, name: Name, parts: &[Vec<u8>]) -> io::Result<File> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(&header(name, parts))?;
    parts.iter().try_for_each(|part| file.write_all(part))?;
    Ok(file)
}

/// Reads parts of the given sizes, and checks them.
pub fn read(path: &Path, name: Name, part_bytes: &[usize]) -> io::Result<Vec<Vec<u8>>> {
    let (mut file, mut stored) = (File::open(path)?, [0; HEADER_BYTES]);
    file.read_exact(&mut stored)?;
    let mut parts = Vec::from_iter(part_bytes.iter().map(|&bytes| vec![0; bytes]));
    parts.iter_mut().try_for_each(|part| file.read_exact(part))?;
    if stored[..] == header(name, &parts) { Ok(parts) } else { Err(io::Error::other("it fails its checksum")) }
}
