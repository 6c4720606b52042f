//! `sinter serve`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::ArgAction;
use sinter_chat::TextModel;
use sinter_checkpoint::{ModelSource, local_path};
use sinter_engine::{CacheFolder, Engine, EngineOptions, SchedulerOptions};
use sinter_media::Sources;
use sinter_server::{Offer, Server, ServerOptions};
use sinter_weights::Model;

use crate::disk_cache::{self, DiskCacheFlags};
use crate::flags::{BatchFlags, MAX_TOKENS, count, short_name, source_digest};
use crate::serving::{RecordFlags, ServingFlags};
use crate::text::{SamplingFlags, TemplateFlags};
use crate::{Result, freetoken, signals};

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
#[command(mut_arg("positional_model", |models| models.action(ArgAction::Append).num_args(1..)))]
#[command(mut_arg("model", |models| models.action(ArgAction::Append)))]
pub struct Flags {
    /// The address to listen on
    #[arg(long, default_value_t = ServerOptions::default().host)]
    pub(crate) host: String,
    /// The port to listen on; 0 takes any free one
    #[arg(long, default_value_t = ServerOptions::default().port)]
    pub(crate) port: u16,
    /// The id in /v1/models, once for each model [default: the last part of its path or id]
    #[arg(long, value_name = "NAME")]
    served_model_name: Vec<String>,
    /// Free the model's memory after this long without a request, as in 10m; the next request loads it again
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = "Model")]
    unload_after: Option<Duration>,
    /// Require this key of every request but /health
    #[arg(long, value_name = "KEY", env = "SINTER_API_KEY", hide_env_values = true)]
    pub(crate) api_key: Option<String>,
    /// Web origins that may call, separated by commas, or *
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',')]
    cors_origins: Vec<String>,
    /// Hosts from which images may be downloaded, separated by commas
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', num_args = 1.., help_heading = "Images")]
    #[arg(conflicts_with = "text_model_only")]
    allowed_media_domains: Vec<String>,
    /// A folder from which images may be read
    #[arg(long, value_name = "DIR", help_heading = "Images", conflicts_with = "text_model_only")]
    allowed_local_media_path: Option<PathBuf>,
    /// The limit for chat requests that set none
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    #[arg(default_value_t = ServerOptions::default().max_output_tokens)]
    max_output_tokens: usize,
    /// The limit on reasoning for requests that set none
    #[arg(long, value_name = "TOKENS", value_parser = count(0, MAX_TOKENS))]
    thinking_budget: Option<usize>,
    /// Template variables for requests that do not set them, as a JSON object
    #[arg(long, value_name = "JSON")]
    default_chat_template_kwargs: Option<String>,
    /// Log each request's parameters and its rendered prompt, which holds the whole conversation
    #[arg(long)]
    log_requests: bool,
    /// Requests that may wait for their turn
    #[arg(long, value_name = "N", value_parser = count(0, 1 << 16))]
    #[arg(default_value_t = SchedulerOptions::default().queue_requests)]
    max_queued_requests: usize,
    /// Host memory for the prefix cache's snapshots; 0 switches the cache off [default: 8192, or less beside
    /// offloaded experts]
    #[arg(long, value_name = "MIB", value_parser = count(0, 1 << 24), help_heading = "Prefix cache")]
    prefix_cache_mib: Option<usize>,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    disk_cache: DiskCacheFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    pub(crate) serving: ServingFlags,
    #[command(flatten)]
    record: RecordFlags,
    #[command(flatten)]
    batch: BatchFlags,
    #[command(flatten)]
    freetoken: freetoken::ServeFlags,
}

/// Seconds, or a number with `s`, `m` or `h` after it.
fn duration(text: &str) -> std::result::Result<Duration, &'static str> {
    let units = [("s", 1), ("m", 60), ("h", 3600), ("", 1)];
    let seconds =
        units.iter().find_map(|(unit, scale)| text.strip_suffix(unit)?.parse::<u32>().ok()?.checked_mul(*scale));
    let seconds = seconds.filter(|&seconds| seconds > 0).ok_or("give a time such as 90s, 10m or 2h")?;
    Ok(Duration::from_secs(seconds.into()))
}

impl Flags {
    /// The id of each model in `/v1/models`.
    pub(crate) fn names(&self) -> Result<Vec<String>> {
        let models = self.serving.model.all();
        let names = match self.served_model_name.len() {
            0 => models.iter().map(|model| short_name(model)).collect(),
            count if count == models.len() => self.served_model_name.clone(),
            _ => return Err("give --served-model-name once for each model, in the same order".into()),
        };
        match names.iter().enumerate().find(|(at, name)| names[..*at].contains(name)) {
            Some((_, name)) => Err(format!("two models are named {name}: give each a --served-model-name").into()),
            None => Ok(names),
        }
    }

    pub(crate) fn text_model(&self, source: &ModelSource) -> Result<TextModel> {
        let mut text_model = self.template.read(source, self.serving.model.definitions.models_dir.as_deref())?;
        text_model.log_chat_format();
        self.sampling.apply(&mut text_model);
        self.freetoken.check_parsers(&text_model)?;
        self.default_chat_template_kwargs.iter().try_for_each(|json| text_model.set_template_defaults(json))?;
        text_model.allow_media(Sources::new(&self.allowed_media_domains, self.allowed_local_media_path.as_deref())?);
        Ok(text_model)
    }

    pub(crate) fn engine_options(&self) -> EngineOptions {
        self.record.options(self.serving.options(self.batch.max_running_requests))
    }

    fn engine(&self, model: &Model, folder: Option<CacheFolder>) -> Result<Engine> {
        let options = self.engine_options();
        let executor = sinter_backend::load(model, &options)?;
        let default_bytes = match self.freetoken.refuses_prefix_cache() {
            true => 0,
            false => SchedulerOptions::default().prefix_cache_bytes.min(executor.host_room().default_bytes),
        };
        let scheduling = SchedulerOptions {
            queue_requests: self.max_queued_requests,
            prefix_cache_bytes: self.prefix_cache_mib.map_or(default_bytes, |mib| mib << 20),
            speculation: self.serving.drafts().mode,
        };
        let disk = folder.map(|folder| disk_cache::for_model(folder, model, &options));
        Ok(Engine::start_with_disk(executor, scheduling, disk))
    }

    /// Loads a model that was found at the start. Nothing is downloaded.
    fn load(&self, path: &Path, folder: Option<CacheFolder>) -> Result<(TextModel, Engine)> {
        let source = sinter_weights::open_source(path, self.serving.model.definitions.models_dir.as_deref())?;
        Ok((self.text_model(&source)?, self.engine(&self.serving.open(&source)?, folder)?))
    }
}

/// Whatever can fail quickly, in any of the models, does so before the first one's weights load.
pub fn run(flags: Flags) -> Result<()> {
    let (flags, names) = flags.names().map(|names| (Arc::new(flags), names))?;
    let reloads = names.len() > 1 || flags.unload_after.is_some();
    if reloads && flags.engine_options().routing_record.is_some() {
        return Err("--record-routing needs one model that stays loaded".into());
    }
    let folder = flags.disk_cache.open(flags.prefix_cache_mib != Some(0) && !flags.freetoken.refuses_prefix_cache())?;
    let source = flags.serving.model.source()?;
    let model = flags.serving.open(&source)?;
    let mut paths = vec![source.path.clone()];
    for other in &flags.serving.model.all()[1..] {
        let source = flags.serving.model.definitions.find(other)?;
        let planned = sinter_backend::plan(&flags.serving.open(&source)?, &flags.engine_options());
        planned.map_err(|error| format!("{other}: {error}"))?;
        flags.text_model(&source)?;
        paths.push(source.path);
    }
    let (loader, for_loader) = (flags.clone(), folder.clone());
    let options = ServerOptions {
        host: flags.host.clone(),
        port: flags.port,
        served_model_name: names[0].clone(),
        source_digests: flags.serving.model.all().iter().map(|model| source_digest(model)).collect(),
        hub_ids: flags
            .serving
            .model
            .all()
            .iter()
            .map(|model| local_path(model).is_none().then(|| model.clone()))
            .collect(),
        api_key: flags.api_key.clone(),
        cors_origins: flags.cors_origins.iter().map(|origin| origin.trim().into()).collect(),
        max_output_tokens: flags.max_output_tokens,
        thinking_budget: flags.thinking_budget,
        log_requests: flags.log_requests,
        offer: reloads.then(|| Offer {
            other_names: names[1..].to_vec(),
            unload_after: flags.unload_after,
            waiting_requests: flags.max_queued_requests,
            load: Arc::new(move |index| {
                loader.load(&paths[index], for_loader.clone()).map_err(|error| error.to_string())
            }),
        }),
        ..ServerOptions::default()
    };
    let server = Server::bind(flags.text_model(&source)?, options)?;
    let engine = flags.engine(&model, folder)?;
    // The server now has the only hold on the model, and can let go of it.
    drop((model, source));
    signals::leave_to_the_server();
    Ok(server.serve(engine)?)
}
