//! What transformers computed for a prompt: `record.py` writes it, and this reads it.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use sinter_checkpoint::{Checkpoint, Dtype};

const HELPER: &str = include_str!("record.py");
pub(super) const LOGITS: &str = "logits/out";

pub struct Recording {
    pub(super) tokens: Vec<u32>,
    /// By `MODULE/in` or `MODULE/out`, a row for each token.
    pub(super) values: BTreeMap<String, Vec<f32>>,
}

impl Recording {
    /// Has `python` run the checkpoint in `folder` on a prompt of `tokens` tokens. The file is kept at `keep_at`.
    pub fn make(python: &Path, folder: &Path, tokens: usize, keep_at: Option<&Path>) -> Result<Recording, String> {
        if !folder.is_dir() {
            return Err(format!("transformers needs a checkpoint's folder, and {} is a file", folder.display()));
        }
        let scratch = tempfile::tempdir().map_err(|cause| format!("cannot make a temporary folder: {cause}"))?;
        let temporary = scratch.path().join("recording.safetensors");
        let file = keep_at.unwrap_or(&temporary);
        let mut command = Command::new(python);
        // `-P` keeps modules in the working directory, which may be the checkpoint's, from being imported.
        command.args(["-P", "-c", HELPER]).args([folder, file]).arg(tokens.to_string());
        let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
        let advice = "--python must name a Python from 3.11 on that has torch and transformers";
        match status.map_err(|cause| format!("cannot run {}: {cause}; {advice}", python.display()))? {
            status if status.success() => Recording::read(file),
            status => Err(format!(
                "transformers could not run {} ({status}), for the reason above. If a module is missing, {advice}",
                folder.display()
            )),
        }
    }

    pub fn read(file: &Path) -> Result<Recording, String> {
        let stored = Checkpoint::open_file(file).map_err(|error| error.0)?;
        let (mut tokens, mut values) = (Vec::new(), BTreeMap::new());
        for tensor in stored.tensors() {
            let bytes = stored.read_whole(tensor).map_err(|error| error.0)?;
            if (&*tensor.name, tensor.dtype) == ("tokens", Dtype::I64) {
                let id = |&word| u32::try_from(i64::from_le_bytes(word)).unwrap_or(u32::MAX);
                tokens = bytes.as_chunks().0.iter().map(id).collect();
            } else if tensor.dtype == Dtype::F32 {
                let floats = bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word));
                values.insert(tensor.name.clone(), floats.collect());
            }
        }
        if tokens.is_empty() || !values.contains_key(LOGITS) {
            return Err(format!("{} is not a recording that `sinter compare` made", file.display()));
        }
        Ok(Recording { tokens, values })
    }
}
