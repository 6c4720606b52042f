//! What a new user runs before any model.

use crate::{IR_CHECK, SINTER, run_with_input, succeed, text};

#[test]
fn doctor_gives_each_problem_a_remedy_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let outcome = run_with_input(SINTER, &["doctor", "--folder", &text(folder.path())], "");
    assert_eq!(outcome.status, Some(1), "{outcome:?}");
    assert!(
        ["problem  Driver", "--device cpu", "NVRTC", "RAM", "Disk"].iter().all(|words| outcome.out.contains(words))
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    let outcome = run_with_input(SINTER, &["doctor", "--folder", &text(&folder.path().join("absent"))], "");
    assert!(outcome.out.contains("problem  Disk") && outcome.out.contains("absent"), "{outcome:?}");
}

#[test]
fn completions_cover_both_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let script = succeed(SINTER, &["completions", shell]).out;
        assert!(script.contains("moe-strategy") && script.contains("ir-check"), "{shell}");
    }
}

/// Of every command.
pub fn helps() -> Vec<String> {
    let overview = succeed(SINTER, &["--help"]).out;
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands = listed.filter_map(|line| line.split_whitespace().next()).filter(|&name| name != "help");
    let mut helps: Vec<_> = commands.map(|name| succeed(SINTER, &[name, "--help"]).out).collect();
    helps.push(succeed(IR_CHECK, &["--help"]).out);
    assert!(helps.len() > 8);
    helps
}

#[test]
fn every_help_groups_its_flags_and_has_an_example_whose_flags_exist() {
    for help in helps() {
        let (flags, examples) = help.split_once("Examples:").unwrap_or_else(|| panic!("no example in {help}"));
        let groups = flags.split(":\n");
        assert!(groups.map(|group| group.matches("\n      --").count()).all(|count| count < 14), "{help}");
        for flag in examples.split_whitespace().filter(|word| word.starts_with("--")) {
            assert!(flags.contains(&format!("{flag} ")), "{flag} in {help}");
        }
    }
}
