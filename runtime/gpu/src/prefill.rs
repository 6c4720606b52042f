//! Enqueues a prefill launch by launch, since its rows vary, and overlaps what crosses PCIe: table rows are read while
//! the first layers run, and in a long step the absent experts of the next layers arrive while this one computes.

use sinter_codegen::ExpertUse;
use sinter_device::TRANSFER_LANES;
use sinter_engine::{EngineError, Span};

use crate::graph_segments::attend_to_routes;
use crate::loaded::{Call, Loaded};
use crate::prefill_streaming::PrefillStreaming;
use crate::step::Mode;

/// Makes room in the expert cache for the prefill's arena and experts. With `in_place`, kernels read pinned experts
/// where they lie.
pub fn make_room(loaded: &mut Loaded, call: &Call, in_place: bool) -> Result<(), EngineError> {
    let Some(cache) = &mut loaded.memory.cache else { return Ok(()) };
    let launch_list = call.mode.launch_list(&loaded.program);
    let tail_bytes = if call.mode == Mode::LongPrefill { launch_list.arena_bytes } else { 0 };
    let prefill = (&loaded.program.banks[..], launch_list);
    let streaming = PrefillStreaming::new(&*loaded.device, cache, prefill, call.rows, tail_bytes, in_place)?;
    loaded.memory.streaming = Some(streaming);
    Ok(())
}

/// After a failure the device is idle, so the next step may write its inputs.
pub fn enqueue(loaded: &mut Loaded, call: &Call, spans: &[Span]) -> Result<(), EngineError> {
    enqueue_launches(loaded, call, spans).inspect_err(|_| {
        _ = (0..TRANSFER_LANES).try_for_each(|lane| loaded.device.await_transfers(lane));
        _ = loaded.device.synchronize();
    })
}

fn enqueue_launches(loaded: &mut Loaded, call: &Call, spans: &[Span]) -> Result<(), EngineError> {
    let (layout, tables_at) = (&call.layout, loaded.first_reader_of_tables(call.mode));
    loaded.device.run(&loaded.upload(call.mode, 0..layout.step_bytes))?;
    let mut follows_launch = false;
    for at in 0..loaded.launch_list(call.mode).launches.len() {
        follows_launch &= !attend_to_experts(loaded, call, at)?;
        if tables_at == Some(at) {
            loaded.read_tables(call, spans)?;
            loaded.device.run(&loaded.upload(call.mode, layout.step_bytes..layout.bytes))?;
            follows_launch = false;
        }
        for command in loaded.commands_of(call, &loaded.launch_list(call.mode).launches, at, follows_launch, &|_| None)
        {
            loaded.device.run(&command)?;
            follows_launch = true;
        }
    }
    Ok(())
}

/// Does what experts need before launch `at` of any mode, and returns whether that was anything.
pub fn attend_to_experts(loaded: &mut Loaded, call: &Call, at: usize) -> Result<bool, EngineError> {
    let any = attend_to_routes(loaded, call, at)?;
    let Some(mut streaming) = loaded.memory.streaming.take_if(|_| call.mode.is_prefill()) else { return Ok(any) };
    let uses = &call.mode.launch_list(&loaded.program).launches[at].experts;
    let args = |used: &'_ ExpertUse| Vec::from_iter(used.linears.iter().map(|own| own.input).chain([used.route]));
    let buffers = Vec::from_iter(uses.iter().flat_map(args).map(|arg| (arg, loaded.buffer(call, arg))));
    let resolve = |arg| buffers.iter().find(|own| own.0 == arg).expect("the launch uses the argument").1;
    let cache = loaded.memory.cache.as_mut().expect("only a cache has streaming");
    let outcome = streaming.before_launch(&*loaded.device, cache, &loaded.program.banks, (at, uses), &resolve);
    loaded.memory.streaming = Some(streaming);
    Ok(outcome? | any)
}
