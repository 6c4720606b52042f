//! Keeps an agent's requests away from the user's proxy, which must not see the conversation.
//!
//! The agents' own settings override their environment, so this reads, but never changes, the files that hold those.

use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use serde_json::Value;

const LISTS: [&str; 2] = ["no_proxy", "NO_PROXY"];

/// The folder that `variable` names, or `usual` in the user's home.
fn agent_folder(variable: &str, usual: &str) -> PathBuf {
    std::env::var_os(variable).map_or_else(|| std::env::home_dir().unwrap_or_default().join(usual), PathBuf::from)
}

fn host_of(url: &str) -> &str {
    url.trim_start_matches("http://").rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']'])
}

/// Both variables, with the server's host after those that the environment or the agent's `own` lists have.
pub fn direct_hosts(url: &str, own: Vec<String>) -> [(&'static str, String); 2] {
    let mut lists = Vec::from_iter(LISTS.iter().filter_map(|name| std::env::var(name).ok()).chain(own));
    lists.retain(|list| !list.is_empty());
    lists.dedup();
    lists.push(host_of(url).into());
    let hosts = if lists.iter().any(|list| list == "*") { "*".into() } else { lists.join(",") };
    LISTS.map(|name| (name, hosts.clone()))
}

/// The lists in the user's and the project's settings for Claude Code, which `--settings` replaces.
pub fn claude_lists() -> Vec<String> {
    let own = agent_folder("CLAUDE_CONFIG_DIR", ".claude").join("settings.json");
    let files = [own, ".claude/settings.json".into(), ".claude/settings.local.json".into()];
    let read = |path| serde_json::from_slice::<Value>(&std::fs::read(path).ok()?).ok();
    let lists = |settings: Value| LISTS.map(|name| settings["env"][name].as_str().map(String::from));
    files.iter().filter_map(read).flat_map(lists).flatten().collect()
}

/// Nothing overrides Codex's `.env` for one run.
pub fn check_codex(url: &str) -> Result<(), String> {
    let (path, host) = (agent_folder("CODEX_HOME", ".codex").join(".env"), host_of(url));
    let set = Vec::from_iter(dotenvy::from_path_iter(&path).into_iter().flatten().flatten());
    let inherited =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let has_proxy = inherited
        .chain(set.clone())
        .any(|(name, value)| !value.is_empty() && ["http_proxy", "all_proxy"].contains(&&*name.to_lowercase()));
    let covers = |entry: &str| {
        let range = entry.parse::<IpNet>().ok().zip(host.parse::<IpAddr>().ok());
        [host, "*"].contains(&entry) || range.is_some_and(|(range, address)| range.contains(&address))
    };
    match set.iter().rfind(|(name, _)| name == "NO_PROXY") {
        Some((_, list)) if has_proxy && !list.split(',').map(str::trim).any(covers) => {
            Err(format!("{} would send the conversation to your proxy. Add {host} to its NO_PROXY", path.display()))
        }
        _ => Ok(()),
    }
}
