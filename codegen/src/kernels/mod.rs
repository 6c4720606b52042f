//! Writes the CUDA text of one launch. Each kernel family has a folder, with its skeletons and the code that fills them.
//!
//! Nothing here decides anything: sizes, waits and the order of parts all come from the `Launch`.

mod attention;
mod builder;
mod delta_rule;
mod drafting;
mod experts;
mod fusion;
mod gemm;
mod gemv;
mod matmul;
pub(crate) mod persistent;
mod sample;
mod select_blocks;
mod whole_attention;

use sinter_lowering::schedule::{Arg, Kernel, Launch, SequenceKernel};

use crate::writer::KernelText;
use builder::KernelBuilder;

/// The kernel, and what each field of its argument holds.
pub(crate) fn write_kernel(launch: &Launch) -> (KernelText, Vec<Arg>) {
    let mut builder = KernelBuilder::new(launch);
    let out = &mut builder;
    match &launch.kernel {
        Kernel::Fusions(parts) => fusion::write_parts(out, parts),
        Kernel::Gemv(gemv) => gemv::write(out, gemv),
        Kernel::Gemm(gemm) => gemm::write(out, gemm),
        Kernel::GroupPicks(group) => gemm::write_group_picks(out, group),
        Kernel::Sequence(kernel) => match &**kernel {
            SequenceKernel::Attention(attention) => attention::write(out, attention),
            SequenceKernel::WholeAttention(attention) => whole_attention::write(out, attention),
            SequenceKernel::SelectBlocks(select) => select_blocks::write(out, select),
            SequenceKernel::DeltaChunks(chunks) => delta_rule::write_chunks(out, chunks),
            SequenceKernel::DeltaRows(rows) => delta_rule::write_rows(out, rows),
            SequenceKernel::DeltaStep(step) => delta_rule::write_step(out, step),
            SequenceKernel::DeltaCommit(commit) => delta_rule::write_commit(out, commit),
        },
        Kernel::Sample(sample) => sample::write(out, sample),
        Kernel::ReplayRoute(route) => experts::write_replay(out, route),
        Kernel::AssignSlots(assign) => experts::write_assign_slots(out, assign),
        Kernel::FetchExperts(copy) => experts::write_fetch(out, copy),
        Kernel::Hidden(transfer) => drafting::write(out, transfer),
    }
    if launch.is_task {
        builder.start_feed();
        match (&launch.kernel, launch.kernel.sequence()) {
            (Kernel::Gemv(gemv), _) => gemv::feed(&mut builder, gemv),
            (_, Some(SequenceKernel::DeltaStep(step))) => delta_rule::feed_step(&mut builder, step),
            _ => {}
        }
    }
    builder.finish()
}
