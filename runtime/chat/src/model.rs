//! What a checkpoint says about text: its tokenizer, chat template, chat format and sampling defaults.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use serde_json::Value;
use sinter_checkpoint::{SmallFiles, carried_definitions};
use sinter_engine::Engine;
use sinter_media::Sources;

use crate::constraint::Compiler;
use crate::definitions::{ChatFormat, Definitions};
use crate::error::{Error, RequestError};
use crate::fields::Fields;
use crate::files::{GENERATION_CONFIG, TOKENIZER, TemplateFile, TextFiles, damaged};
use crate::job::{Input, Sampling, read_sampling};
use crate::prompt::{Prompter, Renderer};
use crate::template::Template;
use crate::tokenizer::Tokenizer;

pub struct TextModel {
    pub tokenizer: Arc<Tokenizer>,
    pub(crate) format: Arc<ChatFormat>,
    pub(crate) sampling: Sampling,
    pub(crate) prompter: Prompter,
    compiler: OnceLock<Result<Compiler, String>>,
}

impl TextModel {
    pub fn open(folder: &Path, models_dir: Option<&Path>) -> Result<TextModel, Error> {
        TextModel::read(&SmallFiles::Folder(folder.into()), models_dir)
    }

    /// Reads no weights. A checkpoint without a chat template opens, and serves only plain completions. The files in
    /// `models_dir` add to or replace the built-in chat formats.
    pub fn read(source: &SmallFiles, models_dir: Option<&Path>) -> Result<TextModel, Error> {
        TextModel::read_with_template(source, models_dir, None)
    }

    /// The Jinja file at `template` replaces the checkpoint's templates, and chooses the chat format.
    pub fn read_with_template(
        source: &SmallFiles,
        models_dir: Option<&Path>,
        template: Option<&Path>,
    ) -> Result<TextModel, Error> {
        let (mut files, carried) = (TextFiles::read(source)?, carried_definitions(source).map_err(|bad| Error(bad.0))?);
        let definitions = Definitions::load(&carried, models_dir)?;
        if let Some(path) = template {
            (files.template, files.tool_template) = (Some(TemplateFile::read(path)?), None);
        }
        let tokenizer = Tokenizer::new(&files, &definitions);
        let mut tokenizer = tokenizer.map_err(|cause| damaged(source, TOKENIZER, cause))?;
        let sampling = sampling_defaults(&files.generation_config)
            .map_err(|bad| damaged(source, GENERATION_CONFIG, bad.message))?;

        let for_tools = files.tool_template.as_ref().or(files.template.as_ref());
        let format = Arc::new(definitions.format_of(for_tools.map_or("", |file| &file.source))?);
        tokenizer.add_end_tokens(&format.end_tokens);
        let tokenizer = Arc::new(tokenizer);
        let compile = |file: &TemplateFile| {
            Template::compile(&file.source, &files.special_tokens())
                .map_err(|cause| Error(format!("{}: the chat template does not compile: {cause}", file.path)))
        };
        let tool_template = files.tool_template.as_ref().map(compile).transpose()?;
        let template = files.template.as_ref().or(for_tools).map(compile).transpose()?;
        let renderer = template.map(|template| Renderer::new(template, tool_template, format.clone())).transpose()?;
        let mut prompter = Prompter::new(tokenizer.clone(), renderer, &definitions.infill);
        if files.tokenizer_config["chat_has_leading_tokens"] == true {
            prompter.chat_start = tokenizer.leading_tokens().map_err(|cause| damaged(source, TOKENIZER, cause))?;
        }
        Ok(TextModel { tokenizer, format, sampling, prompter, compiler: OnceLock::new() })
    }

    /// Sets template variables, given as a JSON object, for requests that do not set them.
    pub fn set_template_defaults(&mut self, json: &str) -> Result<(), Error> {
        let variables = serde_json::from_str(json)
            .map_err(|error| Error(format!("the template's default variables are no JSON object: {error}")))?;
        Ok(self.prompter.set_template_defaults(&variables)?)
    }

    /// What is set here replaces the checkpoint's defaults.
    pub fn set_sampling_defaults(&mut self, defaults: Sampling) {
        self.sampling = defaults.or(self.sampling);
    }

    /// Other servers' names for the parsers of calls and of reasoning that this model's replies get.
    pub fn parser_names(&self) -> [&[String]; 2] {
        [&self.format.tool_call_parsers, &self.format.reasoning_parsers]
    }

    /// Lets requests name images by more than data URLs.
    pub fn allow_media(&mut self, sources: Sources) {
        self.prompter.images.sources = sources;
    }

    /// Prompts are for this engine from now on, which decides whether they may have images.
    pub fn attach(&self, engine: &Engine) {
        self.prompter.images.limits.get_or_init(|| engine.image_limits());
    }

    /// The tokens of a plain text, as a completion's prompt would have them.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.tokenizer.encode(text, true).map_err(Error)
    }

    /// The tokens of the prompt that a generation would run, however many they are. Images are not decoded.
    pub fn tokenize(&self, input: &Input) -> Result<Vec<u32>, RequestError> {
        Ok(self.prompter.prompt(input, None)?.tokens)
    }

    pub fn has_chat_template(&self) -> bool {
        self.prompter.has_template()
    }

    /// Tells whoever starts a server whether chats and tool calls will work.
    pub fn log_chat_format(&self) {
        let path = &self.format.path;
        if !self.has_chat_template() {
            tracing::warn!("the model has no chat template, so chats are refused; give one with --chat-template FILE");
        } else if self.prompter.has_foreign_calls() {
            tracing::warn!(
                "the template does not write tool calls as {path} reads them, so they may come back as text"
            );
        } else {
            tracing::info!("reasoning and tool calls are read by {path}");
        }
    }

    pub(crate) fn compiler(&self) -> Result<&Compiler, String> {
        self.compiler.get_or_init(|| Compiler::new(&self.tokenizer)).as_ref().map_err(Clone::clone)
    }
}

fn sampling_defaults(generation_config: &Value) -> Result<Sampling, RequestError> {
    let fields = Fields::of_body(generation_config)?;
    let mut sampling = read_sampling(&fields)?;
    if fields.flag("do_sample")? == Some(false) {
        sampling.temperature = Some(0.0);
    }
    Ok(sampling)
}
