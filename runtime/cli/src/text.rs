//! The flags that replace what a checkpoint says about text: its chat template and its sampling defaults.

use std::path::{Path, PathBuf};

use sinter_chat::{Sampling, TextModel};
use sinter_checkpoint::ModelSource;

use crate::Result;

#[derive(Clone, clap::Args)]
pub(crate) struct TemplateFlags {
    /// A Jinja file to use in place of the checkpoint's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

impl TemplateFlags {
    pub(crate) fn read(&self, source: &ModelSource, models_dir: Option<&Path>) -> Result<TextModel> {
        Ok(TextModel::read_with_template(&source.files, models_dir, self.chat_template.as_deref())?)
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Default sampling [default: from generation_config.json]")]
pub(crate) struct SamplingFlags {
    /// 0 is greedy
    #[arg(long, value_name = "T", value_parser = between(0.0, 100.0))]
    temperature: Option<f32>,
    /// Sample from this many of the likeliest tokens; 0 is off
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Sample from the likeliest tokens that add up to this share; 1 is off
    #[arg(long, value_name = "P", value_parser = between(0.0, 1.0))]
    top_p: Option<f32>,
    /// Leave out the tokens below this share of the likeliest one; 0 is off
    #[arg(long, value_name = "P", value_parser = between(0.0, 1.0))]
    min_p: Option<f32>,
    /// Taken once from the logit of each token that was generated
    #[arg(long, value_name = "X", value_parser = between(-2.0, 2.0), allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Taken from a token's logit for each time that it was generated
    #[arg(long, value_name = "X", value_parser = between(-2.0, 2.0), allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Scales down the logits of the tokens so far, those of the prompt too; 1 is off
    #[arg(long, value_name = "X", value_parser = between(0.01, 100.0))]
    repetition_penalty: Option<f32>,
}

impl SamplingFlags {
    pub(crate) fn apply(&self, model: &mut TextModel) {
        model.set_sampling_defaults(Sampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repetition_penalty,
        });
    }
}

fn between(min: f32, max: f32) -> impl Fn(&str) -> std::result::Result<f32, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| (min..=max).contains(number));
        number.ok_or_else(|| format!("expected a number from {min} to {max}"))
    }
}
