//! Refuses the flags that a run could not honour, before anything is downloaded or loaded.

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use sinter_engine::{Device, Speculation};

const NO_EXPERT_CACHE: &str = "the CPU reads every expert from host memory, and has no expert cache";
const NO_VRAM: &str = "the CPU uses no GPU memory; --ram-limit caps what it does use";

/// The flags that need generated kernels: each with the values that hold on the CPU too, and why the others do not.
const KERNEL_FLAGS: &[(&str, &[&str], &str)] = &[
    ("gpu", &[], "it names a GPU"),
    ("layer-split", &[], "it shares the layers among GPUs"),
    ("target", &[], "it chooses a GPU's kernels"),
    ("no-pass", &[], "the CPU runs the graph node by node, without the compiler's passes"),
    ("persistent-kernel", &["auto", "off"], "the CPU launches no kernels"),
    ("vram", &[], "it describes a GPU"),
    ("vram-limit", &[], NO_VRAM),
    ("memory-ratio", &[], NO_VRAM),
    ("pin-limit", &[], "the CPU pins no memory; --ram-limit caps what it does use"),
    ("embed-weights", &["host"], "the CPU keeps every weight in host memory"),
    ("kv-cache-dtype", &["auto"], "the CPU keeps its KV cache in f32"),
    ("dtype", &["auto"], "the CPU has --cpu-activations instead"),
    ("moe-strategy", &["auto", "cpu"], NO_EXPERT_CACHE),
    ("moe-cache-size", &[], NO_EXPERT_CACHE),
    ("moe-cache-rate", &[], NO_EXPERT_CACHE),
    ("moe-cache-mem", &[], NO_EXPERT_CACHE),
    ("moe-cache-auto", &[], NO_EXPERT_CACHE),
    ("moe-prefill-hit-d2d", &[], NO_EXPERT_CACHE),
    ("record-routing", &[], "only generated kernels can record their routing"),
    ("routing-trace", &[], "only generated kernels can replay a routing trace"),
    ("profile", &[], "only generated kernels can be profiled"),
];

/// A command, with the flags that the user typed for it.
pub(crate) struct CommandLine<'a> {
    pub command: &'a Command,
    pub matches: &'a ArgMatches,
}

impl CommandLine<'_> {
    pub(crate) fn check(&self) -> Result<(), String> {
        self.check_device()?;
        self.check_drafts()?;
        self.check_bench()
    }

    fn id(&self, flag: &str) -> Option<&str> {
        self.command.get_arguments().find(|arg| arg.get_long() == Some(flag)).map(|arg| arg.get_id().as_str())
    }

    /// The first value of a flag, unless the flag was left to its default.
    fn typed(&self, flag: &str) -> Option<String> {
        let id = self.id(flag).filter(|id| self.matches.value_source(id) == Some(ValueSource::CommandLine))?;
        Some(self.matches.get_raw(id)?.next()?.to_string_lossy().into())
    }

    fn first_typed<'f>(&self, flags: &[&'f str]) -> Option<&'f str> {
        flags.iter().copied().find(|flag| self.typed(flag).is_some())
    }

    fn check_device(&self) -> Result<(), String> {
        let Some(&device) = self.id("device").and_then(|id| self.matches.get_one::<Device>(id)) else { return Ok(()) };
        let refused = KERNEL_FLAGS.iter().find_map(|&(flag, on_cpu, why)| {
            let value = self.typed(flag).filter(|value| !on_cpu.contains(&value.as_str()))?;
            Some((if on_cpu.is_empty() { format!("--{flag}") } else { format!("--{flag} {value}") }, why))
        });
        let Some((flag, why)) = refused else { return Ok(()) };
        // With either of these flags `auto` plans for a GPU, and never falls back.
        let may_fall_back = self.first_typed(&["gpu", "vram"]).is_none();
        let cause = match device {
            Device::Cpu => "--device is cpu",
            Device::Auto if may_fall_back && sinter_backend::missing_gpu().is_some() => "this machine has no GPU",
            _ => return Ok(()),
        };
        Err(format!("{flag} needs a GPU, but {cause}: {why}. Leave it out, or run on a GPU with --device cuda"))
    }

    fn speculation(&self) -> Option<Speculation> {
        self.id("speculate").and_then(|id| self.matches.get_one(id)).copied()
    }

    fn check_drafts(&self) -> Result<(), String> {
        let is_off_by_default = matches!(self.command.get_name(), "bench" | "compile");
        let is_off = self.speculation().map_or(is_off_by_default, |mode| mode == Speculation::Off);
        match self.first_typed(&["draft-vocabulary", "draft-scheme"]) {
            Some(flag) if is_off => Err(format!("--{flag} needs the draft head: add --speculate auto or N")),
            _ => Ok(()),
        }
    }

    /// Each way of measuring takes only some of `bench`'s flags. Clap refuses the pairs that do not depend on a value.
    fn check_bench(&self) -> Result<(), String> {
        if self.command.get_name() != "bench" {
            return Ok(());
        }
        let is_typed = |flag| self.typed(flag).is_some();
        let refuse =
            |flags, why| self.first_typed(flags).map_or(Ok(()), |flag| Err(format!("--{flag} cannot be used: {why}")));
        if !is_typed("image") {
            refuse(&["image-min-tokens", "image-max-tokens"], "only --image loads the vision tower")?;
        }
        if let Some(Speculation::Depth(_)) = self.speculation() {
            let why = "--speculate N times rounds, and nothing else; for columns use --speculate auto";
            refuse(&["columns", "context-sweep", "agents", "image", "profile-trace"], why)?;
            let has_lengths = self.matches.get_many::<usize>("profile").is_some_and(|lengths| lengths.ne(&[128]));
            return if has_lengths {
                refuse(&["profile"], "a round is profiled after 128 tokens only")
            } else {
                Ok(())
            };
        }
        refuse(&["assumed-tokens"], "it needs --speculate N")?;
        let measures_columns = match self.first_typed(&["context-sweep", "routing-trace", "image", "profile"]) {
            None => true,
            Some("image") => is_typed("columns"),
            Some("profile") => is_typed("columns") || is_typed("json"),
            Some(_) => false,
        };
        if !measures_columns && self.speculation() == Some(Speculation::Auto) {
            refuse(&["speculate"], "`auto` drafts only while columns are measured")?;
        }
        if !measures_columns && self.first_typed(&["routing-trace", "image"]).is_none() {
            refuse(&["runs"], "a sweep and a profile each run once")?;
        }
        Ok(())
    }
}
