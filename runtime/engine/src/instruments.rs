//! What `ir-check` and `bench` ask of an executor. Serving uses none of it.

use sinter_ir::{Data, ValueId};

use crate::{EngineError, Executor, Image, Span};

/// A value that a launch wrote, for every row of the step.
#[derive(Clone, Debug)]
pub struct Captured {
    pub launch: String,
    pub value: ValueId,
    /// Whether the plan stores the value as bf16.
    pub is_narrow: bool,
    pub data: Data,
}

/// What a launch added to a step: the time from the end of the one before it to its own.
#[derive(Clone, Debug)]
pub struct LaunchTime {
    pub kernel: String,
    /// The RON path of what it computes.
    pub launch: String,
    /// What a `Tuning` knows it by, if it has variants.
    pub shape: Option<String>,
    pub seconds: f64,
    /// The weights and state that it moves for one row.
    pub bytes: u64,
}

pub trait Tracer: Executor {
    /// Runs a step without drafts one launch at a time, and hands over what each launch wrote.
    fn trace(&mut self, spans: &[Span], sink: &mut dyn FnMut(Captured)) -> Result<(), EngineError>;

    /// Whether attention's keys and values are cached as 8-bit floats.
    fn has_fp8_kv_cache(&self) -> bool {
        false
    }
}

fn needs_kernels(to: &str) -> EngineError {
    EngineError(format!("only generated kernels can {to}: use --device cuda"))
}

/// Times each launch. An executor without launches keeps the defaults.
pub trait Profiler {
    /// Advances spans without drafts, as a step does.
    fn profile(&mut self, _spans: &[Span]) -> Result<Vec<LaunchTime>, EngineError> {
        Err(needs_kernels("be profiled"))
    }

    /// Runs spans with drafts, and keeps one row of each. The lists are the drafts, their verification and the commit.
    fn profile_round(&mut self, _spans: &[Span]) -> Result<[Vec<LaunchTime>; 3], EngineError> {
        Err(needs_kernels("be profiled"))
    }

    fn profile_image(&mut self, _image: &Image) -> Result<Vec<LaunchTime>, EngineError> {
        Ok(Vec::new())
    }
}

/// The yardsticks of a benchmark, and its control over which experts are chosen.
pub trait Benchmark {
    /// Bytes of weights and state that decoding one token at `position` moves.
    fn bytes_per_token(&self, position: usize) -> u64;

    /// Measures how fast the memory that holds the weights reads, in bytes per second.
    fn measure_bandwidth(&mut self) -> Result<f64, EngineError>;

    /// From now on, position `p` takes row `first_row + p` of `EngineOptions::routing_trace`, wrapping round.
    fn seek_routing(&mut self, _first_row: usize) -> Result<(), EngineError> {
        Err(needs_kernels("replay a routing trace"))
    }

    /// In the next step, rows from `first_row` on take the routing trace's row `offset` further on.
    fn detour_routing(&mut self, _first_row: usize, _offset: usize) {}

    /// From now on, experts cross each GPU's link no faster than this, as they would on a slower machine.
    fn limit_link(&mut self, _bytes_per_second: f64) -> Result<(), EngineError> {
        Err(needs_kernels("have a link to limit"))
    }
}

/// An executor with all its instruments, which is what loading a model gives.
pub trait Backend: Tracer + Profiler + Benchmark {}

impl<T: Tracer + Profiler + Benchmark> Backend for T {}
