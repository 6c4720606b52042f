//! Everything that an executor needs to run a graph on a device: kernels, launches, and the memory they refer to.

use std::fmt::Write;

use sinter_ir::ValueId;
use sinter_lowering::schedule::{
    self, Arg, Bank, Covers, ExpertUse, Grid, Input, Join, Region, StagedRows, State, Static, Traffic,
};

pub type LaunchList = schedule::LaunchList<Launch>;
pub type Drafting = schedule::Drafting<Launch>;

/// The words that a launch of a persistent kernel has for its tasks. With two more, they are as many as a driver takes.
pub const PERSISTENT_WORDS: usize = 4090;

#[derive(Clone, Debug)]
pub struct Program {
    /// They include files of `HEADERS`.
    pub kernels: Vec<Kernel>,
    /// Decodes and samples one row.
    pub single: LaunchList,
    /// Decodes and samples up to `DECODE_ROWS` rows, each of its own sequence.
    pub batch: LaunchList,
    /// The same for up to `CompileOptions::wide_rows`.
    pub wide: Option<LaunchList>,
    /// Runs spans of any lengths, up to the input of the head.
    pub prefill: LaunchList,
    /// The same for more rows, with a larger arena.
    pub other_prefill: Option<LaunchList>,
    /// The same for so few rows that reading the weights takes most of the time.
    pub short_prefill: Option<LaunchList>,
    /// Turns rows of `prefill.output`, copied into `head.input`, into logits, and samples. It touches no state, and
    /// needs a `Step` of its own for the samples and positions.
    pub head: LaunchList,
    /// As `batch`, for spans with drafts. It logs its updates to recurrent state and applies none.
    pub verifying: Option<LaunchList>,
    pub drafting: Option<Drafting>,
    /// For each of the graph's other entries, a launch list that runs one span up to the entry's output.
    pub entries: Vec<(String, LaunchList)>,
    pub inputs: Vec<Input>,
    pub statics: Vec<Static>,
    pub banks: Vec<Bank>,
    pub states: Vec<State>,
    pub staged: Vec<StagedRows>,
    pub page_tokens: usize,
    pub pages_per_sequence: usize,
    /// Slow fallbacks, for the log.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Kernel {
    pub name: String,
    pub text: String,
    pub threads: usize,
    pub shared_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Launch {
    /// The RON path of what it computes.
    pub name: String,
    /// An index into `Program::kernels`.
    pub kernel: usize,
    /// If that kernel is persistent.
    pub task: Option<Task>,
    /// What a `Tuning` knows it by, if it has variants.
    pub shape: Option<String>,
    pub covers: Covers,
    pub grid: Grid,
    pub join: Join,
    pub args: Vec<Arg>,
    /// For each argument: the bytes of a row if it is a buffer of the plan, and otherwise 0.
    pub row_bytes: Vec<usize>,
    /// The values that are complete once it has run. Later launches may reuse their regions.
    pub writes: Vec<(ValueId, Region)>,
    pub traffic: Traffic,
    pub experts: Vec<ExpertUse>,
}

/// A launch's code within a persistent kernel.
#[derive(Clone, Debug)]
pub struct Task {
    /// As that of a kernel.
    pub name: String,
    /// What `persistent.cuh` reads in front of the launch's arguments.
    pub header: u64,
}

impl Task {
    pub(crate) fn header(kind: usize, arguments: usize, launch: &schedule::Launch) -> u64 {
        assert!(kind.max(arguments) < 1 << 12, "no kernel that a driver takes has as many");
        (kind | arguments << 12 | launch.warps() << 24 | launch.grid.x << 32) as u64
    }
}

impl Program {
    /// The name of a launch's task, or else of its kernel.
    pub fn code_name<'a>(&'a self, launch: &'a Launch) -> &'a str {
        launch.task.as_ref().map_or(&self.kernels[launch.kernel].name, |task| &task.name)
    }

    /// A line for each launch, with tabs between its list, number, name, kernel, grid, threads and shared bytes.
    pub fn launch_table(&self) -> String {
        let lists =
            [("single", &self.single), ("batch", &self.batch), ("prefill", &self.prefill), ("head", &self.head)];
        let mut lists = Vec::from_iter(lists.map(|(name, list)| (name, &list.launches[..])));
        lists.extend(self.wide.iter().map(|list| ("wide", &list.launches[..])));
        lists.extend(self.short_prefill.iter().map(|list| ("short prefill", &list.launches[..])));
        lists.extend(self.other_prefill.iter().map(|list| ("long prefill", &list.launches[..])));
        if let Some((verifying, head)) = self.verifying.as_ref().zip(self.drafting.as_ref()) {
            lists.extend([("verify", &verifying.launches[..]), ("commit", &verifying.commit)]);
            lists.push(("prefill commit", &self.prefill.commit));
            lists.extend([("draft single", &head.single.launches[..]), ("draft batch", &head.batch.launches)]);
            lists.extend([("draft absorb", &head.absorb.launches[..]), ("recall", std::slice::from_ref(&head.recall))]);
        }
        lists.extend(self.entries.iter().map(|(name, list)| (name.as_str(), &list.launches[..])));
        let mut table = String::new();
        for (list, launches) in lists {
            for (at, launch @ Launch { name, kernel, grid, .. }) in launches.iter().enumerate() {
                let (Kernel { threads, shared_bytes, .. }, kernel) = (&self.kernels[*kernel], self.code_name(launch));
                _ = writeln!(table, "{list}\t{at}\t{name}\t{kernel}\t{grid}\t{threads}\t{shared_bytes}");
            }
        }
        table
    }
}
