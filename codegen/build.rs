//! Lists the files of `cuda/`, so that a new skeleton needs no line of Rust to be embedded.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=cuda");
    let folder = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("cuda");
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "cuh" || extension == "h") {
            entries.push(format!("({:?}, include_str!({path:?})),", path.file_name().unwrap_or_default()));
        }
    }
    entries.sort();
    fs::write(Path::new(&env::var("OUT_DIR")?).join("headers.rs"), format!("&[{}]", entries.concat()))?;
    Ok(())
}
