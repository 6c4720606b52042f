//! Tells from their names which GGUF files of a folder or a repository make up one model.
//!
//! A model is one file, or parts named `NAME-00001-of-00003.gguf`. A name usually ends in its quantisation. The vision
//! tower, the draft head and the n-gram table may each be in a companion file beside it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use indicatif::HumanBytes;

use crate::error::{Error, Result};
use crate::index::{MAX_FILES, split_part};

const EXTENSION: &str = ".gguf";
const SEPARATORS: [char; 2] = ['-', '.'];
/// The word in its name that marks each kind of companion. Only the tower's may follow other words.
const TOWER: &str = "mmproj";
const COMPANIONS: [&str; 3] = [TOWER, "mtp", "ple"];
/// The quantiser's calibration data is a GGUF file too.
const CALIBRATION: &str = "imatrix";

/// The free memory of this machine.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub vram_bytes: Option<u64>,
    pub ram_bytes: u64,
}

/// One file, or the parts of a split one.
#[derive(Clone, Debug)]
pub(crate) struct FileSet {
    /// The path without the part's number and the extension.
    stem: String,
    /// Every part that should exist, in order.
    pub parts: Vec<String>,
    /// The size of the parts that do exist.
    pub bytes: u64,
}

/// The GGUF files of one folder or repository, by their paths within it.
pub(crate) struct Catalog {
    models: Vec<FileSet>,
    /// Models that the repository has, but not this copy of it. Labels and tags mean what they do among all.
    absent: Vec<FileSet>,
    companions: Vec<(&'static str, FileSet)>,
}

pub(crate) fn is_gguf(name: &str) -> bool {
    stem_of(name).is_some()
}

fn stem_of(name: &str) -> Option<&str> {
    let (stem, extension) = name.split_at_checked(name.len().checked_sub(EXTENSION.len())?)?;
    extension.eq_ignore_ascii_case(EXTENSION).then_some(stem)
}

/// A name without its last word, which is usually the quantisation.
fn family(name: &str) -> &str {
    name.rsplit_once(SEPARATORS).map_or("", |(family, _)| family)
}

/// Whether a name ends in a type of weights: a few letters that end in Q, F or FP, and then a number of bits.
pub(super) fn ends_in_type(name: &str) -> bool {
    let word = name.rsplit(SEPARATORS).next().unwrap_or_default().to_lowercase();
    let letters = word.split_once(|letter: char| letter.is_ascii_digit()).map_or("", |(letters, _)| letters);
    letters.len() <= 4 && ["q", "f", "fp"].iter().any(|end| letters.ends_with(end))
}

impl FileSet {
    /// The set that a file belongs to.
    pub fn of(file: &str) -> FileSet {
        let stem = stem_of(file).unwrap_or(file);
        match split_part(stem).filter(|(_, number, count)| (1..=*count).contains(number) && *count <= MAX_FILES) {
            Some((name, _, count)) => {
                let part = |number| format!("{name}-{number:05}-of-{count:05}{}", &file[stem.len()..]);
                FileSet { stem: name.into(), parts: (1..=count).map(part).collect(), bytes: 0 }
            }
            None => FileSet { stem: stem.into(), parts: vec![file.into()], bytes: 0 },
        }
    }

    /// The file's name with no folder, part or extension.
    pub fn name(&self) -> &str {
        self.stem.rsplit('/').next().unwrap_or_default()
    }

    fn folder(&self) -> &str {
        &self.stem[..self.stem.len() - self.name().len()]
    }

    /// The path of the first part, without the extension.
    fn first_stem(&self) -> &str {
        stem_of(&self.parts[0]).unwrap_or(&self.stem)
    }

    /// Whether `tag` is this set's `label`, or that with more of the path before it.
    pub fn is_exactly(&self, label: &str, tag: &str) -> bool {
        let tag = stem_of(tag).unwrap_or(tag).to_lowercase();
        [&*self.stem, self.first_stem()].iter().any(|stem| stem.to_lowercase().ends_with(&tag))
            && tag.ends_with(&label.to_lowercase())
    }

    fn has_words(&self, words: &str) -> bool {
        let spaced = |text: &str| format!("-{}-", text.to_lowercase().replace('.', "-"));
        // Where underscores part the words too, only the last ones are certain.
        spaced(self.name()).contains(&spaced(words))
            || spaced(self.name()).ends_with(&spaced(words).replacen('-', "_", 1))
    }
}

impl Catalog {
    pub fn new<'a>(files: impl IntoIterator<Item = (&'a str, u64)>) -> Catalog {
        let mut sets = BTreeMap::new();
        for (file, bytes) in files.into_iter().filter(|(file, _)| is_gguf(file)).take(MAX_FILES) {
            let set = FileSet::of(file);
            let set = sets.entry(set.parts[0].clone()).or_insert(set);
            set.bytes = set.bytes.saturating_add(bytes);
        }
        let mut catalog = Catalog { models: Vec::new(), absent: Vec::new(), companions: Vec::new() };
        for set in sets.into_values() {
            let name = set.name().to_lowercase();
            let is_role = |role: &&str| {
                name.split(['-', '.', '_']).enumerate().any(|(at, word)| word == *role && (at == 0 || *role == TOWER))
            };
            match COMPANIONS.into_iter().find(is_role) {
                Some(role) => catalog.companions.push((role, set)),
                None if name.starts_with('.')
                    || name.starts_with(CALIBRATION)
                    || name.ends_with(&format!(".{CALIBRATION}")) => {}
                None => catalog.models.push(set),
            }
        }
        catalog
    }

    /// The files in `dir` and in the folders directly below it.
    pub fn of_folder(dir: &Path) -> Catalog {
        let list = |prefix: String| {
            let entries = fs::read_dir(dir.join(&prefix)).into_iter().flatten().flatten().take(MAX_FILES);
            entries.filter_map(move |entry| Some(prefix.clone() + entry.file_name().to_str()?))
        };
        let below = |name: String| list(format!("{name}/")).chain([name]);
        let sized =
            |name: String| Some((fs::metadata(dir.join(&name)).ok().filter(|found| found.is_file())?.len(), name));
        let files = Vec::from_iter(list(String::new()).flat_map(below).filter(|name| is_gguf(name)).filter_map(sized));
        Catalog::new(files.iter().map(|(bytes, name)| (&**name, *bytes)))
    }

    /// `files` are those of the repository that this is a partial copy of.
    pub fn within<'a>(mut self, files: impl IntoIterator<Item = &'a str>) -> Catalog {
        self.absent = Catalog::new(files.into_iter().map(|file| (file, 0))).models;
        self.absent.retain(|set| self.models.iter().all(|held| held.parts != set.parts));
        self
    }

    fn all(&self) -> impl Iterator<Item = &FileSet> + Clone {
        self.models.iter().chain(&self.absent)
    }

    /// Some repositories have a model both whole and in parts. Only the name of its first part then means the parts.
    fn is_split_copy(&self, set: &FileSet) -> bool {
        self.all().any(|other| other.stem == set.stem && other.parts.len() < set.parts.len())
    }

    pub fn is_empty(&self) -> bool {
        self.models.is_empty()
    }

    /// The model that `tag` names, or the only one. Otherwise the error lists them, as `place:TAG`.
    pub fn choose(&self, place: &str, tag: Option<&str>, memory: &dyn Fn() -> Option<Memory>) -> Result<&FileSet> {
        let (labels, sets) = (self.labels(), Vec::from_iter(self.all()));
        let (wanted, held) = (tag.map(|tag| stem_of(tag).unwrap_or(tag)), self.models.len());
        let matching = |fits: &dyn Fn(usize, &str) -> bool| {
            Vec::from_iter((0..sets.len()).filter(|&at| wanted.map_or(at < held, |tag| fits(at, tag))))
        };
        let exact = matching(&|at, tag| labels[at].eq_ignore_ascii_case(tag) || self.path_of(sets[at]) == tag);
        let loose = matching(&|at, tag| sets[at].has_words(tag) && !self.is_split_copy(sets[at]));
        let complaint = match (&exact[..], &loose[..], tag) {
            (&[at], ..) | ([], &[at], _) if at < held => return Ok(sets[at]),
            _ if self.is_empty() => return Err(Error("it has no GGUF model".into())),
            (.., None) => "it has several GGUF models".to_owned(),
            ([_], _, Some(tag)) | ([], [] | [_], Some(tag)) => format!("it has no quantisation {tag:?}"),
            (.., Some(tag)) => format!("several of its files match {tag:?}"),
        };
        let (mut labelled, memory) = (self.labelled(), memory());
        labelled.sort_by_key(|(_, set)| set.bytes);
        let width = labelled.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
        let mut lines = vec![format!("{complaint}. Choose one, as in {place}:{}", labelled[0].0.escape_debug())];
        for (label, set) in labelled {
            let bytes = self.companions_of(set).iter().fold(set.bytes, |sum, other| sum.saturating_add(other.bytes));
            let (label, size) = (label.escape_debug().to_string(), HumanBytes(bytes).to_string());
            let line = format!("  {label:<width$}  {size:>11}  {}", memory.map_or("", |memory| verdict(bytes, memory)));
            lines.push(line.trim_end().to_owned());
        }
        if memory.is_some() {
            lines.push(
                "This compares file sizes with free memory. The context needs more, and an n-gram table stays on disk."
                    .into(),
            );
        }
        Err(Error(lines.join("\n")))
    }

    pub fn labelled(&self) -> Vec<(&str, &FileSet)> {
        self.labels().into_iter().zip(&self.models).collect()
    }

    /// The path that names a set and no other.
    fn path_of<'a>(&self, set: &'a FileSet) -> &'a str {
        if self.is_split_copy(set) { set.first_stem() } else { &set.stem }
    }

    /// For each model, what its name has beyond the words that all share. Its path tells equal names apart.
    fn labels(&self) -> Vec<&str> {
        let mut shared = self.models.first().map_or("", |set| family(set.name()));
        let follows = |set: &FileSet, shared: &str| {
            set.name().strip_prefix(shared).is_some_and(|rest| rest.starts_with(SEPARATORS))
        };
        while !shared.is_empty() && !self.all().all(|set| follows(set, shared)) {
            shared = family(shared);
        }
        let is_unique = |set: &FileSet| self.all().all(|other| other.name() != set.name() || other.stem == set.stem);
        let skipped = if shared.is_empty() { 0 } else { shared.len() + 1 };
        let start = |set: &FileSet| if is_unique(set) { set.folder().len() + skipped } else { 0 };
        self.all().map(|set| &self.path_of(set)[start(set)..]).collect()
    }

    /// At most one companion of each kind: the nearest, then that of the model's own quantisation, then the smallest.
    pub fn companions_of(&self, model: &FileSet) -> Vec<&FileSet> {
        let (name, tag) = (model.name().to_lowercase(), model.name().rsplit(SEPARATORS).next().unwrap_or_default());
        let shortest = self.models.iter().map(|set| family(set.name())).min_by_key(|family| family.len()).unwrap_or("");
        // A companion that names no model is only trusted where every model is a quantisation of the same one.
        let is_one_family = self.models.len() <= 1
            || !shortest.is_empty() && self.models.iter().all(|set| set.name().contains(shortest));
        let lies_with_another = |set: &FileSet| {
            !["", model.folder()].contains(&set.folder())
                && self.models.iter().any(|other| other.folder() == set.folder())
        };
        let belongs = |role: &str, set: &FileSet| {
            let own = set.name().to_lowercase();
            let is_role_last = own.ends_with(role);
            let own = if is_role_last { &own } else { family(&own) }.replacen(role, "", 1);
            match own.trim_matches(['-', '.', '_']) {
                "" | "model" => is_one_family && !lies_with_another(set),
                // The companion's own type may come before its role.
                own => {
                    name.contains(own)
                        || is_role_last && ends_in_type(own) && !family(own).is_empty() && family(&name) == family(own)
                }
            }
        };
        let best = |role| {
            let candidates = self.companions.iter().filter(|(own, set)| *own == role && belongs(role, set));
            candidates
                .map(|(_, set)| set)
                .min_by_key(|set| (set.folder() != model.folder(), !set.has_words(tag), set.bytes))
        };
        COMPANIONS.into_iter().filter_map(best).collect()
    }
}

fn verdict(bytes: u64, Memory { vram_bytes, ram_bytes }: Memory) -> &'static str {
    match vram_bytes {
        Some(vram_bytes) if bytes <= vram_bytes => "fits in VRAM",
        Some(_) if bytes <= ram_bytes => "fits in RAM, for offloaded experts",
        None if bytes <= ram_bytes => "fits in RAM",
        _ => "larger than this machine's memory",
    }
}
