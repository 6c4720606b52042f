//! Follows the manual's worked examples word for word.

use std::fs;

use tempfile::TempDir;

use crate::server::serve_as;
use crate::*;

/// A `ron` block is saved under the last name quoted before it, an `sh` block is run, and each line of a `text` block
/// must be in what that printed. Gives the first command that fails.
fn follow(page: &str, edit: impl Fn(&str) -> String) -> Result<(), String> {
    let (manual, folder) = (fs::read_to_string(repository().join("docs").join(page)).unwrap(), TempDir::new().unwrap());
    std::os::unix::fs::symlink(repository().join("tests"), folder.path().join("tests")).unwrap();
    let path = format!("{}:{}", text(Path::new(SINTER).parent().unwrap()), std::env::var("PATH").unwrap());
    let (parts, mut printed) = (Vec::from_iter(manual.split("```")), String::new());
    let mut server = None;
    for [before, block] in parts.as_chunks().0 {
        match block.split_once('\n').unwrap() {
            ("ron", file) => {
                let name = before.rsplit('`').nth(1).unwrap();
                let built_in = fs::read_to_string(repository().join(name.replace("mine/", "models/"))).unwrap();
                assert_eq!(file, built_in, "{page} has drifted from the built-in file");
                fs::write(folder.path().join(name), edit(file)).unwrap();
            }
            // The server takes a free port, and not the page's.
            ("sh", line) if line.starts_with("sinter serve") => {
                let args = Vec::from_iter(line.split_whitespace().skip(1).chain(["--port", "0"]));
                server = Some(serve_as(command(SINTER, &args).current_dir(folder.path())));
            }
            ("sh", line) if line.starts_with("curl") => {
                let route = line.split_once(":1919").unwrap().1.split(' ').next().unwrap();
                let body = line.rsplit('\'').nth(1).unwrap();
                let reply = server.as_ref().unwrap().1(&format!("POST {route}"), body.into());
                assert!(reply["usage"]["completion_tokens"].as_u64() > Some(0), "{reply}");
            }
            ("sh", script) => {
                let run =
                    command("sh", &["-ec", script]).current_dir(folder.path()).env("PATH", &path).output().unwrap();
                if !run.status.success() {
                    return Err(String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into());
                }
                printed = String::from_utf8(run.stdout).unwrap();
            }
            (_, lines) => lines.lines().for_each(|line| assert!(printed.contains(line), "no {line:?} in:\n{printed}")),
        }
    }
    Ok(())
}

// The same files are built in, so each page is also followed with a mistake, to show that the reader's copy is used.

#[test]
fn adding_a_model() {
    follow("adding-a-model.md", str::to_owned).unwrap();
    let error = follow("adding-a-model.md", |file| file.replace("intermediate_size", "hidden_size")).unwrap_err();
    assert!(error.contains("cannot bind matrix \"layers.0.mlp.gate_proj\""), "{error}");
}

#[test]
fn adding_a_scheme() {
    follow("adding-a-scheme.md", str::to_owned).unwrap();
    let error = follow("adding-a-scheme.md", |file| file.replace("[1, 32]", "[1, 16]")).unwrap_err();
    assert!(error.contains("fits no scheme"), "{error}");
}
