//! Holds the manual to the commands, and to itself.

use std::fs;

use crate::*;

/// Each page's path and text, with the README first.
fn pages() -> Vec<(PathBuf, String)> {
    let paths = repository().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = [repository().join("README.md")].into_iter().chain(paths.filter(|path| text(path).ends_with(".md")));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn flags(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c != '-' && !c.is_ascii_alphanumeric()).filter(|word| word.starts_with("--"))
}

#[test]
fn every_flag_in_the_help_is_in_the_manual() {
    let manual = String::from_iter(pages().into_iter().map(|page| page.1));
    for help in first_steps::helps() {
        flags(&help).for_each(|flag| assert!(flags(&manual).any(|known| known == flag), "{flag} is not documented"));
    }
}

#[test]
fn links_lead_somewhere_and_the_readme_lists_every_page() {
    let pages = pages();
    let anchor = |heading: &str| {
        let kept =
            heading.trim_start_matches('#').trim().replace(|c: char| !c.is_alphanumeric() && !" -".contains(c), "");
        kept.replace(' ', "-").to_lowercase()
    };
    for (path, page) in &pages {
        let name = path.file_name().unwrap().to_str().unwrap();
        assert!(name == "README.md" || pages[0].1.contains(&format!("(docs/{name})")), "the README lacks {name}");
        let links = page.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, place) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let target = fs::read(target).unwrap_or_else(|_| panic!("{name} links to {link}"));
            let target = String::from_utf8_lossy(&target);
            let mut headings = target.lines().filter(|line| line.starts_with('#'));
            assert!(place.is_empty() || headings.any(|heading| anchor(heading) == place), "{name} links to {link}");
        }
    }
}
