//! How each agent is pointed at a server for one run. None of the user's own files is written.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::proxies;

/// Claude Code and opencode ask for no more than this by themselves.
const MAX_OUTPUT_TOKENS: usize = 32_000;

/// A served model, as an agent needs to know it.
pub struct Target {
    pub url: String,
    pub key: Option<String>,
    pub model: String,
    pub context_tokens: usize,
    pub sees_images: bool,
}

impl Target {
    /// Agents keep this much of the context free, so it must leave most of it for the conversation.
    fn output_tokens(&self) -> usize {
        (self.context_tokens / 4).min(MAX_OUTPUT_TOKENS)
    }

    /// Agents want a key even where the server does not.
    fn key(&self) -> String {
        self.key.clone().unwrap_or("unused".into())
    }
}

#[derive(Default)]
pub struct Invocation {
    pub variables: Vec<(&'static str, String)>,
    pub args: Vec<String>,
    pub files: Vec<(PathBuf, Value)>,
}

pub struct Agent {
    pub program: &'static str,
    /// Its name on npm.
    pub package: &'static str,
    configure: fn(&Target, &Path) -> Invocation,
}

pub const AGENTS: &[(&str, &Agent)] = &[
    ("claude", &Agent { program: "claude", package: "@anthropic-ai/claude-code", configure: claude }),
    ("codex", &Agent { program: "codex", package: "@openai/codex", configure: codex }),
    ("opencode", &Agent { program: "opencode", package: "opencode-ai", configure: opencode }),
];

impl Agent {
    /// Claude Code reads only its last `--settings`, and without Sinter's it would talk to the user's usual provider.
    pub fn check_args(&self, args: &[OsString]) -> Result<(), &'static str> {
        let mut flags =
            args.iter().take_while(|word| *word != "--").filter_map(|word| word.to_str()?.split('=').next());
        if self.program == "claude" && flags.any(|flag| flag == "--settings") {
            return Err("--settings would replace the settings that point Claude Code at this server. Put yours in \
                        .claude/settings.local.json");
        }
        Ok(())
    }

    pub fn check_proxy(&self, url: &str) -> Result<(), String> {
        if self.program == "codex" { proxies::check_codex(url) } else { Ok(()) }
    }

    /// The invocation's files belong in `folder`.
    pub fn invocation(&self, target: &Target, folder: &Path) -> Invocation {
        let mut invocation = (self.configure)(target, folder);
        invocation.variables.extend(proxies::direct_hosts(&target.url, Vec::new()));
        invocation
    }
}

/// The `env` of the user's settings overrides the environment, and only `--settings` overrides that.
fn claude(target: &Target, folder: &Path) -> Invocation {
    let mut variables = json!({
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key(),
        "ANTHROPIC_API_KEY": "",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": target.context_tokens.to_string(),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": target.output_tokens().to_string(),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        // Without this, a renamed Opus makes Claude Code rewrite "opus" as "opus[1m]" in the user's settings.
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "ANTHROPIC_MODEL": target.model,
        "ANTHROPIC_SMALL_FAST_MODEL": target.model,
    });
    for family in ["FABLE", "OPUS", "SONNET", "HAIKU"] {
        variables[format!("ANTHROPIC_DEFAULT_{family}_MODEL")] = target.model.clone().into();
    }
    // Any of these would send the conversation to a cloud instead.
    for cloud in ["BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY"] {
        variables[format!("CLAUDE_CODE_USE_{cloud}")] = "".into();
    }
    for (name, hosts) in proxies::direct_hosts(&target.url, proxies::claude_lists()) {
        variables[name] = hosts.into();
    }
    let file = folder.join("sinter-claude.json");
    let args = vec!["--settings".into(), file.to_string_lossy().into()];
    Invocation { args, files: vec![(file, json!({"env": variables}))], ..Invocation::default() }
}

/// A value is TOML, whose strings JSON's are. Codex has no setting for the longest reply.
fn codex(target: &Target, _: &Path) -> Invocation {
    let url = json!(format!("{}/v1", target.url));
    let provider = format!(r#"{{name="Sinter",base_url={url},wire_api="responses",env_key="SINTER_API_KEY"}}"#);
    let mut settings = vec![
        format!("model={}", json!(target.model)),
        format!("review_model={}", json!(target.model)),
        r#"model_provider="sinter""#.into(),
        format!("model_providers.sinter={provider}"),
        format!("model_context_window={}", target.context_tokens),
        format!("model_auto_compact_token_limit={}", target.context_tokens - target.output_tokens()),
        r#"web_search="disabled""#.into(),
    ];
    settings.extend((!target.sees_images).then(|| "features.view_image=false".into()));
    let args = settings.into_iter().flat_map(|setting| ["-c".into(), setting]).collect();
    Invocation { variables: vec![("SINTER_API_KEY", target.key())], args, files: Vec::new() }
}

/// opencode merges this over the user's own files.
fn opencode(target: &Target, _: &Path) -> Invocation {
    let model = json!({
        "attachment": target.sees_images,
        "modalities": {"input": if target.sees_images { &["text", "image"][..] } else { &["text"] }, "output": ["text"]},
        "limit": {"context": target.context_tokens, "output": target.output_tokens()},
    });
    let provider = json!({
        "name": "Sinter",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": format!("{}/v1", target.url), "apiKey": target.key()},
        "models": {&target.model: model},
    });
    let name = format!("sinter/{}", target.model);
    let mut config =
        json!({"model": name, "small_model": name, "enabled_providers": ["sinter"], "provider": {"sinter": provider}});
    // The user may have given these a model of a provider that is now switched off.
    for agent in ["build", "plan", "general", "explore", "compaction", "summary", "title"] {
        config["agent"][agent]["model"] = name.clone().into();
    }
    Invocation { variables: vec![("OPENCODE_CONFIG_CONTENT", config.to_string())], ..Invocation::default() }
}
