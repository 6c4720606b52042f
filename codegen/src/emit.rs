//! Writes the kernel of every launch of a schedule. Launches whose texts are equal share one kernel.

use foldhash::HashMap;
use rayon::prelude::*;
use sinter_lowering::schedule::{self, Arg, Memory, PersistentKernel, Schedule};

use crate::kernels::{persistent, write_kernel};
use crate::program::{Drafting, Kernel, Launch, LaunchList, Program, Task};
use crate::writer::KernelText;

pub fn emit(schedule: &Schedule) -> Program {
    let mut all = Kernels::default();
    let Memory { inputs, statics, banks, states, staged, paging } = schedule.memory.clone();
    let [single, batch, prefill, head] =
        [&schedule.single, &schedule.batch, &schedule.prefill, &schedule.head].map(|list| all.list(list));
    let optional = [&schedule.wide, &schedule.long_prefill, &schedule.short_prefill];
    let [wide, other_prefill, short_prefill] = optional.map(|list| list.as_ref().map(|list| all.list(list)));
    let speculation = schedule.speculation.as_ref().map(|(verifying, head)| {
        let verifying = all.list(verifying);
        let [single, batch, absorb] = [&head.single, &head.batch, &head.absorb].map(|list| all.list(list));
        let schedule::Drafting { absorb_rows, input, export, first_state, .. } = *head;
        let recall = all.launch(&head.recall, write_kernel(&head.recall));
        (verifying, Drafting { recall, single, batch, absorb, absorb_rows, input, export, first_state })
    });
    let (verifying, drafting) = speculation.unzip();
    let entries = schedule.entries.iter().map(|(name, list)| (name.clone(), all.list(list))).collect();
    Program {
        kernels: all.kernels,
        single,
        batch,
        wide,
        prefill,
        other_prefill,
        short_prefill,
        head,
        verifying,
        drafting,
        entries,
        inputs,
        statics,
        banks,
        states,
        staged,
        page_tokens: paging.page_tokens,
        pages_per_sequence: paging.pages_per_sequence,
        warnings: schedule.warnings.clone(),
    }
}

/// Emits launches that belong to no schedule, so that a kernel family can be run on its own.
pub fn emit_launches(launches: &[schedule::Launch]) -> (Vec<Kernel>, Vec<Launch>) {
    let mut all = Kernels::default();
    let launches = all.launches(launches, None);
    (all.kernels, launches)
}

#[derive(Default)]
struct Kernels {
    kernels: Vec<Kernel>,
    by_text: HashMap<KernelText, usize>,
}

impl Kernels {
    fn list(&mut self, list: &schedule::LaunchList) -> LaunchList {
        list.with_launches(self.launches(&list.launches, list.persistent.as_ref()), self.launches(&list.commit, None))
    }

    fn launches(&mut self, launches: &[schedule::Launch], persistent: Option<&PersistentKernel>) -> Vec<Launch> {
        let written: Vec<_> = launches.par_iter().map(write_kernel).collect();
        let (mut tasks, mut emitted) = (Vec::new(), Vec::new());
        for (launch, (text, args)) in launches.iter().zip(written) {
            if !launch.is_task {
                emitted.push(self.launch(launch, (text, args)));
                continue;
            }
            let (name, known) = (text.name(launch.kernel.label()), tasks.iter().position(|known| *known == text));
            let header = Task::header(1 + known.unwrap_or(tasks.len()), args.len(), launch);
            tasks.extend(known.is_none().then_some(text));
            emitted.push(Launch { task: Some(Task { name, header }), ..describe(launch, 0, args) });
        }
        if let Some(own) = persistent {
            let kernel = self.kernel(persistent::write(own, &tasks), "persistent", own.threads(), own.shared_bytes());
            emitted.iter_mut().filter(|launch| launch.task.is_some()).for_each(|launch| launch.kernel = kernel);
        }
        emitted
    }

    fn kernel(&mut self, text: KernelText, label: &str, threads: usize, shared_bytes: usize) -> usize {
        let kernel = *self.by_text.entry(text).or_insert_with_key(|text| {
            let (name, text) = text.named(label);
            self.kernels.push(Kernel { name, text, threads, shared_bytes: 0 });
            self.kernels.len() - 1
        });
        // One text may serve launches with different row counts.
        self.kernels[kernel].shared_bytes = self.kernels[kernel].shared_bytes.max(shared_bytes);
        kernel
    }

    fn launch(&mut self, launch: &schedule::Launch, (text, args): (KernelText, Vec<Arg>)) -> Launch {
        describe(launch, self.kernel(text, launch.kernel.label(), launch.threads, launch.shared_bytes), args)
    }
}

fn describe(launch: &schedule::Launch, kernel: usize, args: Vec<Arg>) -> Launch {
    let row_bytes = |arg: &Arg| {
        let bound = launch.bindings.buffers.values().find(|bound| bound.place == *arg);
        bound.map_or(0, |bound| bound.buffer.row_bytes())
    };
    Launch {
        row_bytes: args.iter().map(row_bytes).collect(),
        covers: launch.covers,
        name: launch.name.clone(),
        kernel,
        task: None,
        shape: launch.shape.clone(),
        grid: launch.grid,
        join: launch.join,
        args,
        writes: launch.writes.clone(),
        traffic: launch.traffic,
        experts: launch.experts.clone(),
    }
}
