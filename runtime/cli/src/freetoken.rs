//! What FreeToken's users type that has no flag of Sinter's own: accepted where Sinter does as asked, and otherwise
//! refused with the remedy.

use clap::error::{ContextKind, ContextValue};
use sinter_chat::TextModel;

const REMEDIES: &[(&str, &str)] = &[
    ("ctl", "ask the server for /health, /metrics or /v1/completions; to resize a cache, restart it"),
    ("shell", "use `sinter chat`, or open a running server's address in a browser"),
    ("daemon", "run `sinter serve` under a supervisor such as systemd; it exits with an error if its engine fails"),
    ("bw", "`sinter doctor` measures the link, and --moe-strategy hybrid measures what it needs as it loads"),
    (
        "--moe-cpu-layers",
        "leave it out, as experts beyond a cap on pinning are staged through a small buffer; --moe-strategy hybrid \
         or cpu computes experts on the CPU in every layer",
    ),
    ("--hf-overrides", "make a folder of links to the checkpoint's files, with your own copy of config.json"),
];

/// What to do instead, if the command line failed at a command or flag that only FreeToken has.
pub(crate) fn remedy(error: &clap::Error) -> Option<String> {
    let kinds = [ContextKind::InvalidSubcommand, ContextKind::InvalidArg];
    let ContextValue::String(word) = kinds.into_iter().find_map(|kind| error.get(kind))? else { return None };
    remedy_for(word)
}

pub(crate) fn remedy_for(word: &str) -> Option<String> {
    let (word, remedy) = REMEDIES.iter().find(|(known, _)| *known == word)?;
    Some(format!("Sinter does not have FreeToken's `{word}`: {remedy}"))
}

/// FreeToken's flags of `serve`. All but `cache_type` are accepted only where they ask for what the server does anyway.
#[derive(clap::Args)]
pub(crate) struct ServeFlags {
    #[arg(long, hide = true, value_parser = ["radix", "naive"], conflicts_with = "prefix_cache_mib")]
    cache_type: Option<String>,
    #[arg(long = "enable-cache-report", hide = true)]
    _enable_cache_report: bool,
    #[arg(long = "enable-special-token-ckpt", hide = true)]
    _enable_special_token_ckpt: bool,
    #[arg(long = "dtype", hide = true, value_parser = ["auto", "bfloat16"])]
    _dtype: Option<String>,
    #[arg(long = "expert-load", hide = true, value_parser = parallel_load)]
    _expert_load: Option<()>,
    #[arg(long = "sampling-defaults", hide = true, value_parser = models_own)]
    _sampling_defaults: Option<()>,
    #[arg(long = "tool-call-parser", hide = true, value_parser = any_parser)]
    tool_call_parser: Option<String>,
    #[arg(long = "reasoning-parser", hide = true, value_parser = any_parser)]
    reasoning_parser: Option<String>,
}

impl ServeFlags {
    /// The chat template decides how replies are parsed, so a parser that is named must be that one.
    pub(crate) fn check_parsers(&self, model: &TextModel) -> Result<(), String> {
        let flags = [("--tool-call-parser", &self.tool_call_parser), ("--reasoning-parser", &self.reasoning_parser)];
        for ((flag, name), known) in flags.into_iter().zip(model.parser_names()) {
            if let Some(name) = name.as_ref().filter(|name| *name != "auto" && !known.contains(name)) {
                let fitting = Vec::from_iter(known.iter().map(String::as_str).chain(["auto"])).join(", ");
                return Err(format!(
                    "{flag} {name} does not match the model's chat template, which decides how replies are parsed: \
                     leave it out, or give one of {fitting}"
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn refuses_prefix_cache(&self) -> bool {
        self.cache_type.as_deref() == Some("naive")
    }
}

fn models_own(source: &str) -> Result<(), &'static str> {
    (source == "model").then_some(()).ok_or("defaults come from generation_config.json; send others in each request")
}

fn parallel_load(how: &str) -> Result<(), &'static str> {
    let refusal = "experts always load in parallel, in pieces that take little memory; --cpu-threads sets how many";
    matches!(how, "auto" | "parallel").then_some(()).ok_or(refusal)
}

fn any_parser(name: &str) -> Result<String, &'static str> {
    match name {
        "off" | "none" => Err("chat replies are always parsed; /v1/completions gives the raw text"),
        _ => Ok(name.into()),
    }
}
