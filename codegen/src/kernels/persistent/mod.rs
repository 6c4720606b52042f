//! Joins the texts of tasks into the kernel of `persistent.cuh`.

use sinter_lowering::schedule::PersistentKernel;

use crate::program::PERSISTENT_WORDS;
use crate::writer::{KernelText, constants};

/// A task's kind is its place among `tasks`, counted from 1.
pub(crate) fn write(kernel: &PersistentKernel, tasks: &[KernelText]) -> KernelText {
    let sizes = constants(&[
        ("WARPS", kernel.warps),
        ("SLOTS", kernel.slots),
        ("SLOT_BYTES", kernel.slot_bytes),
        ("IN_FLIGHT", kernel.in_flight),
        ("TASK_AT", kernel.task_offset),
        ("RING_AT", kernel.ring_offset),
        ("WORDS", PERSISTENT_WORDS),
    ]);
    let bulk = if kernel.bulk_copies { "#define BULK_COPIES\n" } else { "" };
    let mut text = KernelText {
        preamble: format!("#define PERSISTENT\n{bulk}struct Persistent {{\n{sizes}}};\n"),
        includes: vec!["persistent.cuh".into()],
        code: String::new(),
    };
    for (task, kind) in tasks.iter().zip(1..) {
        let unknown = Vec::from_iter(task.includes.iter().filter(|header| !text.includes.contains(header)).cloned());
        text.includes.extend(unknown);
        text.code += &format!("namespace task{kind} {{\n{}}}\n", task.code);
    }
    let dispatch = |function: &str, parameters: &str, arguments: &str| {
        let case =
            |kind| format!("case {kind}: return task{kind}::{function}(*(const task{kind}::Args*)words{arguments});\n");
        let cases: String = (1..=tasks.len()).map(case).collect();
        format!(
            "static DEVICE void {function}(int kind, const u64* words{parameters}) {{\nswitch (kind) {{\n{cases}}}\n}}\n"
        )
    };
    let (run, feed) = (dispatch("run", "", ""), dispatch("feed", ", Producer& producer", ", producer"));
    text.code += &format!(
        "struct Tasks {{\n{run}{feed}}};\nPERSISTENT_KERNEL(KERNEL_NAME, persistent::THREADS, persistent::Args) {{\n\
         persistent::run<Tasks>(args, ended_ns);\n}}\n"
    );
    text
}
