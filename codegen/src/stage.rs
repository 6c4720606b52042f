//! Cuts a program into pipeline stages, one for each GPU. Each is a program of its own, with only the kernels, weights and state that it uses.
//!
//! Arenas keep their layout, so what crosses a cut lies at the same offsets on both sides.

use std::collections::BTreeSet;
use std::ops::Range;

use sinter_lowering::schedule::{Arg, Join};

use crate::program::{Launch, LaunchList, Program};

fn launches_of_layers(list: &LaunchList, layers: &Range<usize>) -> LaunchList {
    let [from, to] = [layers.start, layers.end].map(|layer| list.cuts.get(layer.checked_sub(1)?));
    let launches = from.map_or(0, |cut| cut.launch)..to.map_or(list.launches.len(), |cut| cut.launch);
    let [receives, sends] = [from, to].map(|cut| cut.map_or(Vec::new(), |cut| cut.live.clone()));
    let launches = starting_plain(list.launches[launches].to_vec());
    let is_own_state = |arg: &Arg| matches!(arg, Arg::State(_)) && launches.iter().any(|own| own.args.contains(arg));
    let commit = list.commit.iter().filter(|launch| launch.args.iter().any(is_own_state));
    let commit = starting_plain(commit.cloned().collect());
    LaunchList { cuts: Vec::new(), receives, sends, ..list.with_launches(launches, commit) }
}

/// The first of a stage's launches has none before it to depend on.
fn starting_plain(mut launches: Vec<Launch>) -> Vec<Launch> {
    if let Some(first) = launches.first_mut() {
        first.join = Join::Plain;
    }
    launches
}

impl Program {
    /// Requires `CompileOptions::cut_layers`, and some of the graph's layers. The first stage also has the entries,
    /// and the last has the head, the sampler and the draft head. A weight that two stages read is in both.
    pub fn stage(&self, layers: Range<usize>) -> Program {
        let (is_first, is_last) = (layers.start == 0, layers.end > self.single.cuts.len());
        let no_head = || LaunchList { launches: Vec::new(), arena_bytes: 0, ..self.head.clone() };
        let if_any = |list: &Option<LaunchList>| list.as_ref().map(|list| launches_of_layers(list, &layers));
        let mut stage = Program {
            single: launches_of_layers(&self.single, &layers),
            batch: launches_of_layers(&self.batch, &layers),
            prefill: launches_of_layers(&self.prefill, &layers),
            wide: if_any(&self.wide),
            other_prefill: if_any(&self.other_prefill),
            short_prefill: if_any(&self.short_prefill),
            head: if is_last { self.head.clone() } else { no_head() },
            verifying: if_any(&self.verifying),
            drafting: self.drafting.as_ref().filter(|_| is_last).cloned(),
            entries: if is_first { self.entries.clone() } else { Vec::new() },
            warnings: self.warnings.clone(),
            kernels: Vec::new(),
            inputs: Vec::new(),
            statics: Vec::new(),
            banks: Vec::new(),
            states: Vec::new(),
            staged: Vec::new(),
            ..*self
        };
        let Indices { kernels, inputs, statics, banks, states, staged } = Indices::of(&mut stage);
        (stage.kernels, stage.inputs, stage.statics, stage.banks, stage.states, stage.staged) = (
            keep_used(&self.kernels, kernels),
            keep_used(&self.inputs, inputs),
            keep_used(&self.statics, statics),
            keep_used(&self.banks, banks),
            keep_used(&self.states, states),
            keep_used(&self.staged, staged),
        );
        let mut experts = 0;
        for bank in &mut stage.banks {
            (bank.first_expert, experts) = (experts, experts + bank.experts);
        }
        stage
    }
}

/// Every index that a program holds into each of its lists.
#[derive(Default)]
struct Indices<'a> {
    kernels: Vec<&'a mut usize>,
    inputs: Vec<&'a mut usize>,
    statics: Vec<&'a mut usize>,
    banks: Vec<&'a mut usize>,
    states: Vec<&'a mut usize>,
    staged: Vec<&'a mut usize>,
}

impl<'a> Indices<'a> {
    fn of(program: &'a mut Program) -> Indices<'a> {
        let mut all = Indices::default();
        let mut launch_lists = vec![&mut program.single, &mut program.batch, &mut program.prefill, &mut program.head];
        launch_lists
            .extend(program.other_prefill.iter_mut().chain(program.entries.iter_mut().map(|entry| &mut entry.1)));
        launch_lists
            .extend([&mut program.wide, &mut program.short_prefill, &mut program.verifying].into_iter().flatten());
        if let Some(head) = &mut program.drafting {
            launch_lists.extend([&mut head.single, &mut head.batch, &mut head.absorb]);
            all.add_launch(&mut head.recall);
            all.inputs.push(&mut head.input);
            all.states.push(&mut head.first_state);
        }
        for LaunchList { launches, commit, receives, sends, .. } in launch_lists {
            launches.iter_mut().chain(commit).for_each(|launch| all.add_launch(launch));
            receives.iter_mut().chain(sends).for_each(|rows| all.add(&mut rows.place));
        }
        all
    }

    fn add_launch(&mut self, launch: &'a mut Launch) {
        self.kernels.push(&mut launch.kernel);
        launch.args.iter_mut().for_each(|arg| self.add(arg));
        for used in &mut launch.experts {
            self.banks.push(&mut used.bank);
            self.add(&mut used.route);
            used.linears.iter_mut().for_each(|linear| self.add(&mut linear.input));
        }
    }

    fn add(&mut self, arg: &'a mut Arg) {
        match arg {
            Arg::Input(index) => self.inputs.push(index),
            Arg::Static(index) => self.statics.push(index),
            Arg::Bank(index) | Arg::RoutingTrace(index) => self.banks.push(index),
            Arg::State(index) => self.states.push(index),
            Arg::Staged { table, .. } => self.staged.push(table),
            Arg::Rows | Arg::Step | Arg::StepRows | Arg::LastSpanRow | Arg::Pages | Arg::Tickets | Arg::Sampled => {}
            Arg::Round(_) | Arg::Arena(_) | Arg::ExpertCache => {}
        }
    }
}

/// The items that are named, in their order. The indices then refer to the result.
fn keep_used<T: Clone>(all: &[T], indices: Vec<&mut usize>) -> Vec<T> {
    let used = Vec::from_iter(BTreeSet::from_iter(indices.iter().map(|index| **index)));
    indices.into_iter().for_each(|index| *index = used.partition_point(|&earlier| earlier < *index));
    used.into_iter().map(|index| all[index].clone()).collect()
}
