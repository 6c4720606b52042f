//! Sizes the kernels of the gated delta rule: in chunks for prefill, and token by token for decode.

use sinter_ir::DeltaRule;

use super::buffers_of;
use super::fusion::{self, fusion_parts, schedule_fusion};
use crate::schedule::kernel::{
    DeltaChunks, DeltaRows, DeltaScan, DeltaShape, DeltaStep, DeltaUpdate, Kernel, Operand, StatePlace,
};
use crate::schedule::launch::{Covers, Grid, Launch, OpLaunches};
use crate::schedule::memory::{Arg, Bindings};
use crate::schedule::persistent::TaskLimits;
use crate::schedule::scope::{Context, PORTABLE_SHARED_BYTES, Scope, check_size, tile_bytes};
use crate::{Fusion, WARP, Work};

const CHUNK: usize = 32;
const FACTOR_WARPS: usize = 4;
/// The bytes of `Lower` and of `Slab` in `delta_factor.cuh`, of which a warp has one at a time.
const LOWER_BYTES: usize = CHUNK * (CHUNK + 4) * 4;
const SLAB_BYTES: usize = CHUNK * (3 * 16 + 4) * 4;
/// With a decay for each channel, a chunk has a second tile of keys, and two chunks must fit in shared memory.
const MAX_CHANNEL_KEY_SIZE: usize = 192;

const STEP_THREADS: usize = 256;
/// The rows of the state of which a thread can hold four columns in registers.
const MAX_HELD_ROWS: usize = 12;
/// In a step of one token each input has a warp of its own, so that all five load at once.
const STEP_INPUT_WARPS: [usize; 5] = [0, 1, 2, 3, 4];
/// In a span each row has four warps, and the last of them works out both scalars.
const SPAN_INPUT_WARPS: [usize; 5] = [0, 1, 2, 3, 3];
const SPAN_ROW_WARPS: usize = 4;
const MAX_SPAN_SIZE: usize = 256;

pub(super) fn of_node(
    scope: Scope,
    op: &DeltaRule,
    launch: &crate::Launch,
    bindings: &Bindings,
) -> Result<OpLaunches, String> {
    let (key, value) = (&scope.graph.node(op.key).shape, &scope.graph.node(op.value).shape);
    let shape = DeltaShape {
        key_heads: key[0],
        heads: value[0],
        key_size: key[1],
        value_size: value[1],
        tiled: op.tiled,
        has_delta: op.has_delta,
        channel_decay: op.decays_by_channel(scope.graph),
    };
    let state = bindings.recurrent.expect("a delta rule is bound to its state");
    if let Work::Heads { prologues, epilogue, .. } = &launch.work {
        return step(scope, shape, state, prologues, epilogue, &launch.fusions).map(Into::into);
    }
    let (_, inputs, output) = buffers_of(launch);
    let operands = [inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], Operand::Fixed(state), output];
    let chunks = delta_chunks(&scope.context(), &shape, operands)?;
    // Four lanes own a column. `log_updates` chooses the offset.
    let columns = block_columns(shape.value_size);
    let kernel = Kernel::from(DeltaRows { shape, columns, state, log_offset: 0, operands });
    let rows = Launch::new(kernel, Grid::per_span(shape.heads * shape.value_size / columns, 1), 4 * columns, 0);
    Ok(chunks.on_chunks_after(rows.into(), Covers::DecodingSpans))
}

/// The columns of a head's state that one block of a prefill owns.
fn block_columns(value_size: usize) -> usize {
    [64, 48, 32, 80].into_iter().find(|&columns| value_size.is_multiple_of(columns)).unwrap_or(16)
}

/// The operands are those of `DeltaChunks`.
pub fn delta_chunks(context: &Context, shape: &DeltaShape, operands: [Operand; 7]) -> Result<OpLaunches, String> {
    context.check()?;
    if context.decode {
        return Err("the chunked delta rule runs one span, so it cannot decode".into());
    }
    let DeltaShape { key_heads, heads, key_size, value_size, .. } = *shape;
    check_size("the delta rule's key heads", key_heads, 1, 1024)?;
    check_size("the delta rule's value heads", heads, key_heads, 1024)?;
    check_size(
        "the delta rule's key size",
        key_size,
        16,
        if shape.channel_decay { MAX_CHANNEL_KEY_SIZE } else { 256 },
    )?;
    check_size("the delta rule's value size", value_size, 16, 4096)?;

    let kernel = |scan| Kernel::from(DeltaChunks { shape: *shape, scan, operands });
    let grid = Grid::per_rows(heads.div_ceil(FACTOR_WARPS), CHUNK);
    let warp_bytes = if shape.channel_decay { SLAB_BYTES } else { LOWER_BYTES };
    let factor = Launch::new(kernel(None), grid, FACTOR_WARPS * WARP, FACTOR_WARPS * warp_bytes);
    // `Decays` and `ChunkFactors` of `delta_chunk.cuh`.
    let decays_bytes = 4 * if shape.channel_decay { key_size } else { 2 * CHUNK };
    let factors_bytes = 2 * CHUNK * (2 * CHUNK + if shape.channel_decay { 3 * key_size } else { 0 }) + decays_bytes;

    // A warp owns 16 columns of the state, and a multiprocessor has four tensor cores. As many warps again move data.
    let columns = block_columns(value_size);
    let chunk_bytes = [key_size, key_size, columns, CHUNK, CHUNK].map(|size| tile_bytes(CHUNK, size));
    let chunk_bytes =
        chunk_bytes.iter().sum::<usize>() + decays_bytes + if shape.channel_decay { chunk_bytes[0] } else { 0 };
    let depth = (PORTABLE_SHARED_BYTES / chunk_bytes).min(3);
    let grid = Grid::fixed(value_size / columns, heads);
    let scan = Launch::new(kernel(Some(DeltaScan { columns, depth })), grid, 4 * columns, depth * chunk_bytes);
    Ok(OpLaunches {
        launches: vec![Launch { resident_blocks: if shape.channel_decay { 3 } else { 4 }, ..factor }, scan],
        scratch_bytes: context.max_rows.div_ceil(CHUNK) * heads * factors_bytes,
    })
}

/// `delta_step.cuh` for rows that are each alone in their span, and otherwise `delta_span.cuh`.
fn step(
    scope: Scope,
    shape: DeltaShape,
    state: Arg,
    inputs: &[Fusion],
    epilogue: &Fusion,
    fusions: &[Fusion],
) -> Result<Launch, String> {
    let DeltaShape { key_size, value_size, .. } = shape;
    let (update, input_warps, threads, resident_blocks, shared_bytes) = if scope.bucket.long_spans {
        if [key_size, value_size].iter().any(|&size| !size.is_multiple_of(16) || size > MAX_SPAN_SIZE) {
            return Err(format!(
                "speculation needs key and value sizes that are multiples of 16 up to {MAX_SPAN_SIZE}"
            ));
        }
        // `log_updates` chooses the offset.
        let update = DeltaUpdate::Logged { offset: 0, row_warps: SPAN_ROW_WARPS, max_rows: scope.bucket.max_rows };
        let threads = (4 * value_size).next_multiple_of(SPAN_ROW_WARPS * WARP);
        // `DeltaSpan::Token`.
        let token_floats = 2 * key_size + 2 * value_size + (shape.decays() + 1).next_multiple_of(4);
        (update, SPAN_INPUT_WARPS, threads, 1, scope.bucket.max_rows * 4 * token_floats)
    } else {
        check_size("the delta rule's value size", value_size, 4, 4 * STEP_THREADS)?;
        let limits =
            scope.task_limits().unwrap_or(TaskLimits { threads: STEP_THREADS, shared_bytes: PORTABLE_SHARED_BYTES });
        let (state_bytes, slices) = (4 * key_size * value_size, limits.threads / (value_size / 4));
        let other_bytes = 32 + 4 * ((2 * slices + 3) * value_size + 2 * key_size + 1 + shape.decays());
        // A task leaves what shared memory it can to the ring.
        let (place, staged_bytes) = match scope.bucket.is_persistent {
            true if key_size.div_ceil(slices) <= MAX_HELD_ROWS => (StatePlace::Registers, 0),
            _ if state_bytes + other_bytes <= limits.shared_bytes => (StatePlace::Shared, state_bytes),
            _ => (StatePlace::Global, 0),
        };
        let resident_blocks = if scope.is_wide() { 3 } else { 2 };
        (DeltaUpdate::InPlace { place }, STEP_INPUT_WARPS, limits.threads, resident_blocks, other_bytes + staged_bytes)
    };
    let heads = scope.part_per_row(shape.heads);
    let inputs = std::array::from_fn(|at| (schedule_fusion(scope, &inputs[at], WARP), input_warps[at]));
    let (epilogue, fusions) =
        (schedule_fusion(scope, epilogue, WARP), fusion_parts(scope, fusions, threads, heads.rows));
    let shared_bytes = shared_bytes.max(fusion::shared_bytes(&fusions));
    let kernel = Kernel::from(DeltaStep { heads, shape, state, update, inputs, epilogue, fusions });
    let grid = Grid::per_row(kernel.blocks_of_parts());
    Ok(Launch { resident_blocks, ..Launch::new(kernel, grid, threads, shared_bytes) })
}
