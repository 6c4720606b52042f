//! A loaded graph, with the state of its sequences.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use sinter_engine::MAX_DRAFTS;
use sinter_ir::{Data, Graph, Node, ValueId, WeightError, Weights};

use crate::dispatch::Dispatch;
use crate::loading::load_matrices;
use crate::matrix::PackedMatrix;
use crate::pool::Pool;
use crate::schedule::{Phase, Schedule};
use crate::state::{Row, Run, State, Step, fixed_bytes, recurrent_elements};
use crate::tensor::{Element, Spares, kind, pick_rows};
use crate::{Options, bandwidth, footprint};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Weights(#[from] WeightError),
    #[error("{0}")]
    Usage(String),
}

fn require(holds: bool, message: &str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Usage(message.into())) }
}

/// Receives a value for every row of a step.
pub type Observer<'a> = &'a mut dyn FnMut(ValueId, &Data);

/// What it takes to run the recurrent nodes again on the first rows of a step.
struct Trial {
    runs: Vec<RunOnTrial>,
    /// The recurrent nodes' operands, by the node that holds each.
    operands: HashMap<usize, Data>,
}

struct RunOnTrial {
    sequence: usize,
    start: usize,
    rows: Range<usize>,
    /// The sequence's recurrent state before the step.
    snapshot: Vec<u8>,
}

pub struct Machine {
    graph: Graph,
    weights: Arc<dyn Weights>,
    options: Options,
    /// A pool takes one caller at a time.
    pool: Arc<Mutex<Pool>>,
    schedule: Schedule,
    matrices: Arc<[PackedMatrix]>,
    /// One for each node, as are `values`.
    states: Vec<State>,
    values: Vec<Option<Data>>,
    spares: Spares,
    /// The rows of the last step, and what the head needs of them.
    rows: Vec<Row>,
    carried: Vec<Data>,
    /// The inputs of the next step.
    fed: HashMap<ValueId, Data>,
    trial: Option<Trial>,
}

fn is_recurrent(graph: &Graph, node: &Node) -> bool {
    recurrent_elements(graph, node) > 0
}

impl Machine {
    /// Reads the weights of a verified graph. `Footprint` says beforehand how much memory that takes.
    pub fn load(graph: &Graph, weights: Arc<dyn Weights>, options: Options) -> Result<Machine, Error> {
        require(options.sequences > 0 && options.page_tokens > 0, "sequences and page_tokens must be above 0")?;
        let pool = Pool::new(options.threads);
        let matrices = load_matrices(graph, weights.as_ref(), &options, &pool)?;
        Machine::start(graph, weights, options, Arc::new(Mutex::new(pool)), matrices.into())
    }

    /// A machine for one of the graph's entries, with state of its own. It shares the weights and the threads.
    pub fn entry(&self, name: &str) -> Result<Machine, Error> {
        let graph = self.graph.entry(name).ok_or_else(|| Error::Usage(format!("the model has no entry `{name}`")))?;
        Machine::start(graph, self.weights.clone(), self.options, self.pool.clone(), self.matrices.clone())
    }

    fn start(
        graph: &Graph,
        weights: Arc<dyn Weights>,
        options: Options,
        pool: Arc<Mutex<Pool>>,
        matrices: Arc<[PackedMatrix]>,
    ) -> Result<Machine, Error> {
        let mut machine = Machine {
            matrices,
            states: graph.values().map(|value| State::new(graph, value, &options)).collect(),
            values: vec![None; graph.nodes.len()],
            schedule: Schedule::of(graph),
            graph: graph.clone(),
            weights,
            options,
            pool,
            spares: Spares::default(),
            rows: Vec::new(),
            carried: Vec::new(),
            fed: HashMap::new(),
            trial: None,
        };
        machine.run(Phase::Constant, &[], &[Row { run: 0, token: 0, position: 0 }], None)?;
        Ok(machine)
    }

    /// The matrices that have no vector kernel for their scheme or shape, and so multiply several times more slowly.
    pub fn slow_matrices(&self) -> Vec<&str> {
        let slow = self.graph.nodes.iter().filter_map(|node| match node.op {
            sinter_ir::Op::Linear { matrix, .. } if !self.matrices[matrix.0 as usize].has_vector_kernel() => {
                Some(matrix)
            }
            _ => None,
        });
        slow.map(|matrix| self.graph.matrix(matrix).name.as_str()).collect()
    }

    fn run(&mut self, phase: Phase, runs: &[Run], rows: &[Row], observer: Option<Observer>) -> Result<(), Error> {
        self.run_chosen(phase, |_, _| true, (runs, rows), observer)
    }

    fn run_chosen(
        &mut self,
        phase: Phase,
        is_chosen: impl Fn(&Graph, &Node) -> bool,
        (runs, rows): (&[Run], &[Row]),
        mut observer: Option<Observer>,
    ) -> Result<(), Error> {
        let tasks = match phase {
            Phase::Constant => &self.schedule.constants,
            Phase::Body => &self.schedule.body,
            Phase::Head => &self.schedule.head,
        };
        let pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        for task in tasks.iter().filter(|task| is_chosen(&self.graph, self.graph.node(task.value))) {
            let (index, node) = (task.value.0 as usize, self.graph.node(task.value));
            let mut out = self.spares.take(node.dtype, rows.len() * node.elements());
            let dispatch = Dispatch {
                isa: self.options.arithmetic.isa,
                pool: &pool,
                graph: &self.graph,
                schedule: &self.schedule,
                weights: self.weights.as_ref(),
                matrices: &self.matrices,
                values: &self.values,
                step: Step {
                    runs,
                    rows,
                    page_tokens: self.options.page_tokens,
                    context_tokens: self.options.context_tokens,
                },
            };
            match self.fed.remove(&task.value) {
                Some(fed) => {
                    require(kind(&fed) == kind(&out), "an input needs its own dtype, and a row for each token")?;
                    out = fed;
                }
                None => dispatch.run(task, &mut self.states[task.sharing.owner], &mut out)?,
            }
            if let Some(observer) = &mut observer {
                observer(task.value, &out);
            }
            self.values[index] = Some(out);
            task.frees.iter().filter_map(|&dead| self.values[dead].take()).for_each(|data| self.spares.give(data));
        }
        Ok(())
    }

    fn check_sequence(&self, sequence: usize) -> Result<(), Error> {
        require(sequence < self.options.sequences, "there is no such sequence")
    }

    fn check_pages(&self, pages: &[u32]) -> Result<(), Error> {
        require(pages.iter().all(|&page| (page as usize) < self.options.pages), "there is no such page")
    }

    /// Gives an input for every row of the next step. A graph that does not read it ignores it.
    pub fn feed(&mut self, name: &str, rows: Data) {
        self.fed.extend(self.graph.input(name).map(|value| (value, rows)));
    }

    /// An export at a row of the last step.
    pub fn export(&self, name: &str, row: usize) -> Result<&[f32], Error> {
        require(row < self.rows.len(), "the last step had no such row")?;
        let value = self.graph.export(name).ok_or_else(|| Error::Usage(format!("the graph exports no `{name}`")))?;
        let (home, elements) = (self.schedule.homes[value.0 as usize], self.graph.node(value).elements());
        Ok(match self.schedule.carried.iter().position(|&carried| carried == home) {
            Some(at) => &f32::of(&self.carried[at])[row * elements..][..elements],
            None => self.values[home].as_ref().map(f32::of).unwrap_or_default(),
        })
    }

    /// Advances each sequence by its tokens. Their logits are left for `logits` to compute.
    pub fn step(&mut self, runs: &[Run], observer: Option<Observer>) -> Result<(), Error> {
        require(!runs.is_empty() && runs.iter().all(|run| !run.tokens.is_empty()), "a step needs tokens")?;
        self.trial = None;
        let mut rows = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            self.check_sequence(run.sequence)?;
            self.check_pages(run.pages)?;
            require(runs[..index].iter().all(|other| other.sequence != run.sequence), "a step names a sequence twice")?;
            let room = run.pages.len() * self.options.page_tokens;
            require(run.start + run.tokens.len() <= room, "a sequence has too few pages for its tokens")?;
            rows.extend((run.start..).zip(run.tokens).map(|(position, &token)| Row { run: index, token, position }));
        }
        if rows.len() != std::mem::take(&mut self.rows).len() {
            self.spares = Spares::default();
        }
        self.run(Phase::Body, runs, &rows, observer)?;
        self.carried = self.schedule.carried.iter().filter_map(|&value| self.values[value].take()).collect();
        self.rows = rows;
        Ok(())
    }

    /// As `step`, but `keep` may then take back the last tokens of the runs that `on_trial` lists.
    pub fn step_on_trial(&mut self, runs: &[Run], on_trial: &[usize]) -> Result<(), Error> {
        let saved = on_trial.iter().map(|&index| {
            let Run { sequence, start, tokens, .. } = runs[index];
            let first_row = runs[..index].iter().map(|run| run.tokens.len()).sum();
            self.check_sequence(sequence)?;
            require(tokens.len() <= MAX_DRAFTS + 1, "a run on trial has more tokens than a ring can take back")?;
            let mut snapshot = Vec::new();
            let recurrent = self.states.iter().zip(&self.graph.nodes).filter(|own| is_recurrent(&self.graph, own.1));
            recurrent.for_each(|(state, _)| state.save(sequence, &mut snapshot));
            Ok(RunOnTrial { sequence, start, rows: first_row..first_row + tokens.len(), snapshot })
        });
        let saved = saved.collect::<Result<_, Error>>()?;
        let recurrent = self.graph.nodes.iter().filter(|node| is_recurrent(&self.graph, node));
        let wanted: HashSet<usize> =
            recurrent.flat_map(|node| node.op.inputs()).map(|input| self.schedule.homes[input.0 as usize]).collect();
        let mut operands = HashMap::new();
        let mut note = |value: ValueId, data: &Data| {
            operands.extend(wanted.get(&(value.0 as usize)).map(|&home| (home, data.clone())));
        };
        self.step(runs, Some(&mut note))?;
        self.trial = Some(Trial { runs: saved, operands });
        Ok(())
    }

    /// Leaves each run that was on trial in the last step as if it had had only its first `kept` tokens.
    pub fn keep(&mut self, kept: &[usize]) -> Result<(), Error> {
        let Trial { runs, operands } = self.trial.take().ok_or_else(|| Error::Usage("no step is on trial".into()))?;
        let fits =
            kept.len() == runs.len() && kept.iter().zip(&runs).all(|(kept, run)| (1..=run.rows.len()).contains(kept));
        require(fits, "each run keeps from one to all of its tokens")?;
        for (RunOnTrial { sequence, start, rows, snapshot }, &kept) in runs.into_iter().zip(kept) {
            let picked = Vec::from_iter(rows.start..rows.start + kept);
            if kept == rows.len() {
                continue;
            }
            let states = self.states.iter_mut().zip(&self.graph.nodes).filter(|own| is_recurrent(&self.graph, own.1));
            states.fold(&snapshot[..], |bytes, (state, _)| state.load(sequence, bytes));
            for (&home, data) in &operands {
                self.values[home] = Some(pick_rows(data, self.graph.nodes[home].elements(), &picked));
            }
            let rows = Vec::from_iter(picked.iter().map(|&row| Row { run: 0, ..self.rows[row] }));
            let tokens = Vec::from_iter(rows.iter().map(|row| row.token));
            let run = Run { sequence, start, tokens: &tokens, pages: &[] };
            self.run_chosen(Phase::Body, is_recurrent, (&[run], &rows), None)?;
        }
        Ok(())
    }

    /// The rows of the last step, which count the tokens of its runs in order.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The logits of these rows of the last step, one row after another.
    pub fn logits(&mut self, rows: &[usize], observer: Option<Observer>) -> Result<Vec<f32>, Error> {
        require(!rows.is_empty() && rows.iter().all(|&row| row < self.rows.len()), "the last step had no such row")?;
        for (&value, data) in self.schedule.carried.iter().zip(&self.carried) {
            self.values[value] = Some(pick_rows(data, self.graph.nodes[value].elements(), rows));
        }
        let picked: Vec<Row> = rows.iter().map(|&row| self.rows[row]).collect();
        self.run(Phase::Head, &[], &picked, observer)?;
        let output = self.schedule.homes[self.graph.output.0 as usize];
        let logits = self.values[output].as_ref().map(f32::of).unwrap_or_default();
        Ok(logits.repeat(if self.schedule.phases[output] == Phase::Constant { rows.len() } else { 1 }))
    }

    pub fn snapshot(&self, sequence: usize) -> Result<Vec<u8>, Error> {
        self.check_sequence(sequence)?;
        let mut bytes = Vec::with_capacity(self.snapshot_bytes());
        self.states.iter().for_each(|state| state.save(sequence, &mut bytes));
        Ok(bytes)
    }

    fn snapshot_bytes(&self) -> usize {
        self.graph.values().map(|value| fixed_bytes(&self.graph, value, &self.options)).sum()
    }

    pub fn restore(&mut self, sequence: usize, snapshot: &[u8]) -> Result<(), Error> {
        self.check_sequence(sequence)?;
        require(snapshot.len() == self.snapshot_bytes(), "the snapshot is not of this graph")?;
        self.states.iter_mut().fold(snapshot, |bytes, state| state.load(sequence, bytes));
        Ok(())
    }

    pub fn copy_page(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.check_pages(&[from, to])?;
        self.states.iter_mut().for_each(|state| state.paged.copy(from as usize, to as usize));
        Ok(())
    }

    /// Each node's part of a page.
    pub fn page_parts(&mut self, page: u32) -> Result<Vec<&mut [f32]>, Error> {
        self.check_pages(&[page])?;
        let paged = self.states.iter_mut().map(|state| &mut state.paged).filter(|paged| paged.floats > 0);
        Ok(paged.map(|paged| paged.page_mut(page as usize)).collect())
    }

    /// Bytes of weights and state that decoding one token at `position` moves.
    pub fn bytes_per_token(&self, position: usize) -> u64 {
        footprint::bytes_per_token(&self.graph, self.weights.as_ref(), position)
    }

    /// How fast this machine's threads read main memory, in bytes per second.
    pub fn measure_bandwidth(&self) -> f64 {
        bandwidth::measure(self.options.arithmetic.isa, &self.pool.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
