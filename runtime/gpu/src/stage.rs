//! Runs steps on one device: the whole model, or some of its layers.
//!
//! A step is prepared, and then run. The device is idle when it is prepared, but for a commit or the draft head's
//! catching up, which read none of the host's inputs.

use sinter_codegen::abi::{Sampling, SpanRows, StepTables};
use sinter_codegen::{Arg, DECODE_ROWS, KEPT_BITS, Launch, RoundArg};
use sinter_device::Command;
use sinter_engine::{Captured, EngineError, EngineOptions, LaunchTime, MAX_BACKLOG, Span, Tower};
use sinter_ir::Data;

use crate::drafting::{Chain, Head, drafts_of};
use crate::graph_segments::DecodeGraphs;
use crate::images::Images;
use crate::loaded::{Call, Loaded, Override};
use crate::regions::read_logits;
use crate::step::{Mode, StepRows};
use crate::{pipeline_transfer, prefill, watching};

pub struct Stage {
    graphs: DecodeGraphs,
    /// Only the first stage has the vision tower, and only the last has the draft head.
    pub images: Option<Images>,
    pub head: Option<Head>,
    /// The step that was prepared last. It has no rows once its results are gone.
    mode: Mode,
    pub step: StepRows,
    /// The rows of the last prefill whose logits are in the arena of `Mode::Head`.
    head_rows: Vec<usize>,
    /// As `Benchmark::detour_routing` left it.
    pub detour: (usize, usize),
    pub loaded: Loaded,
}

pub fn no_head() -> EngineError {
    EngineError("the model has no draft head".into())
}

/// Pairs the spans that have drafts with their part of the step's samplings.
fn chains_of<'a>(spans: &[Span<'a>], mut samplings: &'a [Sampling]) -> Vec<Chain<'a>> {
    let chains = spans.iter().map(|&span| {
        let (own, rest) = samplings.split_at(span.sampled_rows());
        samplings = rest;
        Chain { span, samplings: own }
    });
    chains.filter(|chain| chain.span.drafts.is_some()).collect()
}

/// Calls `run` on the spans, with `drafts` in place of the drafts of those that have any.
pub fn with_drafts<T>(spans: &[Span], drafts: &[Vec<u32>], run: impl FnOnce(&[Span]) -> T) -> T {
    let drafted = spans.iter().filter(|span| span.drafts.is_some()).zip(drafts);
    let tokens = Vec::from_iter(drafted.map(|(span, drafts)| [&span.tokens[..=span.start], drafts].concat()));
    let mut tokens = tokens.iter();
    let filled = |span: &Span<'_>| span.drafts.and_then(|_| tokens.next());
    let filled = Vec::from_iter(spans.iter().map(filled));
    run(&Vec::from_iter(
        spans.iter().zip(filled).map(|(span, own)| Span { tokens: own.map_or(span.tokens, |own| own), ..*span }),
    ))
}

impl Stage {
    pub fn new(loaded: Loaded, options: &EngineOptions) -> Result<Stage, EngineError> {
        let tower = Tower::of(&loaded.model, options, loaded.limits.context_tokens)?;
        Ok(Stage {
            head: Head::new(&loaded)?,
            graphs: DecodeGraphs::capture(&loaded)?,
            images: tower.filter(|_| !loaded.program.entries.is_empty()).map(Images::new),
            mode: Mode::Single,
            step: StepRows::default(),
            head_rows: Vec::new(),
            detour: (0, 0),
            loaded,
        })
    }

    fn call(&self) -> Call {
        Call { spans: self.step.spans.clone(), ..self.loaded.call(self.mode, self.step.len()) }
    }

    fn last_position(&self) -> usize {
        self.step.rows.last().map_or(0, |row| row.position as usize)
    }

    /// Writes the inputs of a checked step, but for table rows, and takes in what the stage before this one sent.
    pub fn prepare(
        &mut self,
        spans: &[Span],
        samplings: &[Sampling],
        sender: Option<&Stage>,
    ) -> Result<(), EngineError> {
        (self.mode, self.step, self.head_rows) =
            (Mode::of(spans, &self.loaded.program), StepRows::default(), Vec::new());
        self.loaded.begin_step()?;
        spans.iter().try_for_each(|span| self.loaded.update_pages(span))?;
        let step = StepRows::of(spans);
        self.images.iter_mut().try_for_each(|images| images.feed(&self.loaded, &step.rows))?;
        // A prefill leaves sampling to the head.
        let tables = step.tables(if self.mode.is_prefill() { &[] } else { samplings });
        StepTables { detour: std::mem::take(&mut self.detour), ..tables }
            .write(self.loaded.memory.inputs_mut(self.mode));
        self.step = step;
        let call = self.call();
        if self.mode.is_prefill() {
            prefill::make_room(&mut self.loaded, &call, false)?;
        }
        sender.map_or(Ok(()), |sender| pipeline_transfer::receive(&self.loaded, &call, &sender.loaded))
    }

    /// Enqueues the prepared step. Its spans have no open drafts.
    fn enqueue(&mut self, spans: &[Span]) -> Result<(), EngineError> {
        let call = self.call();
        let enqueued = match self.mode.is_prefill() {
            true => prefill::enqueue(&mut self.loaded, &call, spans),
            false => self.graphs.enqueue(&mut self.loaded, &call, &mut |loaded| loaded.read_tables(&call, spans)),
        };
        enqueued.inspect_err(|_| self.step = StepRows::default())?;
        // `Mode::Verify` only logs recurrent updates, even those of a plain decode row.
        let is_plain = |span: &SpanRows| span.first_log_row < 0;
        if self.mode == Mode::Verify && self.step.spans.iter().any(is_plain) {
            self.loaded.run(&self.commit_commands(|span| is_plain(span).into()))?;
        }
        Ok(())
    }

    /// Follows the prepared step's launches with copies for the next stage, and waits for them.
    pub fn send(&self) -> Result<(), EngineError> {
        pipeline_transfer::send(&self.loaded, &self.call())
    }

    pub fn run_and_send(&mut self, spans: &[Span]) -> Result<(), EngineError> {
        self.enqueue(spans).and_then(|()| self.send())
    }

    /// Runs the prepared step on the last stage, and returns a token for each of `samplings`.
    pub fn run_and_sample(&mut self, spans: &[Span], samplings: &[Sampling]) -> Result<Vec<u32>, EngineError> {
        self.enqueue(spans)?;
        let mut tokens = Vec::new();
        for samplings in samplings.chunks(self.loaded.program.head.max_rows) {
            if self.mode.is_prefill() {
                self.enqueue_head(samplings)?;
            }
            self.loaded.synchronize()?;
            tokens.extend(self.loaded.memory.sampled_tokens(samplings.len()));
        }
        self.loaded.memory.recorder.iter_mut().for_each(|recorder| recorder.append(self.step.len()));
        Ok(tokens)
    }

    /// Hands rows of the last prefill to the head, in rising order. The head's last run must have ended.
    fn prepare_head(&mut self, samplings: &[Sampling]) -> Result<Call, EngineError> {
        let (loaded, rows) = (&mut self.loaded, Vec::from_iter(samplings.iter().map(|own| own.row as usize)));
        self.step.write_for_sampler(samplings, loaded.memory.inputs_mut(Mode::Head));
        let input = loaded.program.head.input.ok_or_else(|| EngineError("the program's head has no input".into()))?;
        let (output, mut done) = (&loaded.launch_list(self.mode).output, 0);
        for run in rows.chunk_by(|before, after| before + 1 == *after) {
            let from = loaded.memory.rows(self.mode, output, run[0], run.len());
            loaded.device.copy(loaded.memory.rows(Mode::Head, &input, done, run.len()), from)?;
            done += run.len();
        }
        self.head_rows = rows;
        Ok(loaded.call(Mode::Head, samplings.len()))
    }

    fn enqueue_head(&mut self, samplings: &[Sampling]) -> Result<(), EngineError> {
        let call = self.prepare_head(samplings)?;
        self.graphs.enqueue(&mut self.loaded, &call, &mut |_| Ok(()))
    }

    /// Greedy samplings for as many rows from `first` on as the head takes at once.
    fn rows_for_head(&self, first: usize) -> Vec<Sampling> {
        let rows = first..self.step.len().min(first + self.loaded.program.head.max_rows);
        rows.map(|row| Sampling { row: row as i32, ..Default::default() }).collect()
    }

    pub fn logits(&mut self, row: usize) -> Result<Vec<f32>, EngineError> {
        if row >= self.step.len() {
            return Err(EngineError(format!("the last step had {} rows, so there is no row {row}", self.step.len())));
        }
        let (mut mode, mut row) = (self.mode, row);
        if mode.is_prefill() {
            if !self.head_rows.contains(&row) {
                self.enqueue_head(&self.rows_for_head(row))?;
            }
            (mode, row) = (Mode::Head, self.head_rows.partition_point(|&earlier| earlier < row));
        }
        let output = &self.loaded.launch_list(mode).output;
        read_logits(&*self.loaded.device, self.loaded.memory.rows(mode, output, row, 1), output)
    }

    /// Runs the sampler again on one row of the last step.
    pub fn resample(&mut self, sampling: Sampling) -> Result<u32, EngineError> {
        let row = sampling.row as usize;
        let (mode, row) = match self.head_rows.binary_search(&row) {
            _ if !self.mode.is_prefill() => (self.mode, row),
            Ok(place) => (Mode::Head, place),
            Err(_) => {
                self.enqueue_head(&[sampling])?;
                self.loaded.device.synchronize()?;
                return Ok(self.loaded.memory.sampled_tokens(1)[0]);
            }
        };
        self.step.write_for_sampler(&[sampling], self.loaded.memory.inputs_mut(Mode::Head));
        let (loaded, launch_list) = (&self.loaded, self.loaded.launch_list(mode));
        let sampler = launch_list.launches.iter().rposition(|launch| launch.args.contains(&Arg::Sampled));
        let sampler = sampler.ok_or_else(|| EngineError("the step has no sampler".into()))?;
        let (step, logits) = (loaded.memory.inputs(Mode::Head).device, &launch_list.output);
        loaded.device.run(&loaded.upload(Mode::Head, 0..loaded.call(Mode::Head, 1).layout.step_bytes))?;
        loaded.run(&loaded.commands(
            &loaded.call(mode, 1),
            &launch_list.launches[sampler..=sampler],
            &|arg| match arg {
                Arg::Step => Some(step.into()),
                Arg::Arena(offset) if offset == logits.offset => Some(loaded.memory.rows(mode, logits, row, 1).into()),
                _ => None,
            },
        ))?;
        loaded.device.synchronize()?;
        Ok(loaded.memory.sampled_tokens(1)[0])
    }

    /// Runs the draft head for the spans that have drafts, waits, and returns the drafts of each.
    pub fn draft(&mut self, spans: &[Span], samplings: &[Sampling]) -> Result<Vec<Vec<u32>>, EngineError> {
        let (chains, mut drafts) = (chains_of(spans, samplings), Vec::new());
        let alike = chains.chunk_by(|a, b| a.span.rows() == b.span.rows());
        for chains in alike.flat_map(|alike| alike.chunks(DECODE_ROWS)) {
            let head = self.head.as_mut().ok_or_else(no_head)?;
            let shape = head.prepare(&mut self.loaded, chains)?;
            head.enqueue(&self.loaded, shape)?;
            self.loaded.device.await_mark()?;
            drafts.extend(drafts_of(&self.loaded, chains));
        }
        Ok(drafts)
    }

    /// Whether `round` can run the spans: all have equally many drafts, and they fit one decode step.
    pub fn is_round(&self, spans: &[Span]) -> bool {
        let is_alike = |span: &Span| span.drafts.is_some() && span.rows() == spans[0].rows();
        spans.iter().all(is_alike) && Mode::of(spans, &self.loaded.program) == Mode::Verify
    }

    /// Drafts and verifies without waiting in between, on a stage that has the whole model. Returns the drafts of each
    /// span, and a token for each row.
    pub fn round(&mut self, spans: &[Span], samplings: &[Sampling]) -> Result<(Vec<Vec<u32>>, Vec<u32>), EngineError> {
        self.prepare(spans, samplings, None)?;
        let chains = chains_of(spans, samplings);
        let enqueued = self.enqueue_round(spans, &chains);
        enqueued.and(self.loaded.synchronize()).inspect_err(|_| self.step = StepRows::default())?;
        let drafts = drafts_of(&self.loaded, &chains);
        for (span, drafts) in self.step.spans.iter().zip(&drafts) {
            let rows = self.step.rows[span.first_row as usize + 1..].iter_mut();
            rows.zip(drafts).for_each(|(row, &draft)| row.token = draft as i32);
        }
        Ok((drafts, self.loaded.memory.sampled_tokens(self.step.len()).to_vec()))
    }

    fn enqueue_round(&mut self, spans: &[Span], chains: &[Chain]) -> Result<(), EngineError> {
        let (call, head) = (self.call(), self.head.as_mut().ok_or_else(no_head)?);
        let shape = head.prepare(&mut self.loaded, chains)?;
        if let Some(graph) = head.whole_round(&self.loaded, shape)? {
            return Ok(self.loaded.device.replay(graph)?);
        }
        head.enqueue(&self.loaded, shape)?;
        // The head is still running when this is called, with the layers before the table queued behind it.
        let mut read_tables = |loaded: &mut Loaded| {
            // Rows that need no draft are read once ahead, which leaves them and this code in the caches.
            let known = spans.iter().map(|span| Span { tokens: &span.tokens[..=span.start], ..*span });
            loaded.read_tables(&call, &Vec::from_iter(known))?;
            loaded.device.await_mark()?;
            with_drafts(spans, &drafts_of(loaded, chains), |spans| loaded.read_tables(&call, spans))
        };
        self.graphs.enqueue(&mut self.loaded, &call, &mut read_tables)
    }

    /// The launches that apply the logged updates of as many of each span's first rows as `kept` says.
    fn commit_commands(&self, kept: impl FnMut(&SpanRows) -> usize) -> Vec<(Command, &Launch)> {
        let kept = Vec::from_iter(self.step.spans.iter().map(kept));
        let pack = |spans: &[usize]| spans.iter().rfold(0, |word, kept| word << KEPT_BITS | kept);
        let words = Vec::from_iter(kept.chunks(u64::BITS as usize / KEPT_BITS).map(pack));
        self.loaded.commands(&self.call(), &self.loaded.launch_list(self.mode).commit, &|arg| match arg {
            Arg::Round(RoundArg::Kept(word)) => Some(Override::Number(words.get(word).copied().unwrap_or(0))),
            _ => None,
        })
    }

    /// `kept` has an entry for each span of the last step that had drafts.
    pub fn commit(&self, kept: &[usize]) -> Result<(), EngineError> {
        let mut kept = kept.iter().copied();
        let of_span = |span: &SpanRows| if span.first_log_row < 0 { 0 } else { kept.next().unwrap_or(0) };
        self.loaded.run(&self.commit_commands(of_span))
    }

    /// As `Drafter::absorb`.
    pub fn absorb(&mut self, span: &Span) -> Result<(), EngineError> {
        let (head, entries) = (self.head.as_ref().ok_or_else(no_head)?, span.rows().saturating_sub(1));
        if entries == 0 {
            return Ok(());
        }
        span.check(&self.loaded.limits)?;
        if entries <= MAX_BACKLOG {
            return head.absorb(&mut self.loaded, span, None);
        }
        let row_at = |position| {
            let wanted = (span.sequence as i32, position as i32);
            self.step.rows.iter().position(|row| (row.sequence, row.position) == wanted)
        };
        let first = row_at(span.start).filter(|_| self.mode.is_prefill() && row_at(span.start + entries - 1).is_some());
        let first = first.ok_or_else(|| EngineError("the hidden states for these entries are gone".into()))?;
        let exported = &self.loaded.launch_list(self.mode).exports[head.export()];
        let hidden = self.loaded.memory.rows(self.mode, exported, first, entries);
        head.absorb(&mut self.loaded, span, Some(hidden))
    }

    /// Runs the prepared step one launch at a time.
    pub fn trace(&mut self, spans: &[Span], sink: &mut dyn FnMut(Captured)) -> Result<(), EngineError> {
        let call = self.call();
        self.loaded.read_tables(&call, spans)?;
        watching::trace(&mut self.loaded, &call, sink)?;
        if !self.mode.is_prefill() || self.loaded.memory.outbox.is_some() {
            return Ok(());
        }
        // The head takes a few rows at a time, and its values are joined.
        let mut joined: Vec<Captured> = Vec::new();
        for first in (0..call.rows).step_by(self.loaded.program.head.max_rows) {
            let (call, mut index) = (self.prepare_head(&self.rows_for_head(first))?, 0);
            watching::trace(&mut self.loaded, &call, &mut |captured| {
                match (joined.get_mut(index).map(|earlier| &mut earlier.data), &captured.data) {
                    (Some(Data::F32(earlier)), Data::F32(more)) => earlier.extend(more),
                    (Some(Data::I64(earlier)), Data::I64(more)) => earlier.extend(more),
                    _ => joined.push(captured),
                }
                index += 1;
            })?;
        }
        joined.into_iter().for_each(sink);
        Ok(())
    }

    /// Runs the prepared step, and times each launch.
    pub fn profile(&mut self, spans: &[Span]) -> Result<Vec<LaunchTime>, EngineError> {
        let call = self.call();
        watching::check_profilable(&self.loaded)?;
        if self.mode.is_prefill() {
            prefill::make_room(&mut self.loaded, &call, true)?;
        }
        self.loaded.read_tables(&call, spans)?;
        watching::time(&self.loaded, &call, self.last_position())
    }

    /// Runs the last `round` again, and commits one row of each span.
    pub fn profile_round(&self) -> Result<[Vec<LaunchTime>; 3], EngineError> {
        let (loaded, head, position) = (&self.loaded, self.head.as_ref().ok_or_else(no_head)?, self.last_position());
        let commit = self.commit_commands(|_| 1);
        Ok([
            head.profile(loaded, position)?,
            watching::time(loaded, &self.call(), position)?,
            watching::time_launches(loaded, head.idle_launch(loaded), commit, position)?,
        ])
    }
}
