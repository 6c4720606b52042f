//! Carries the rows that are live at a cut from one stage to the next.
//!
//! They go through the sender's pinned outbox, which the receiver reads as it would any host memory. So no device ever
//! sees an address of another, and the cards need no peer access.

use sinter_codegen::LiveRows;
use sinter_device::Buffer;
use sinter_engine::EngineError;

use crate::loaded::{Call, Loaded};

/// The call's rows of each of `live`, with their offset in an outbox.
fn placed(loaded: &Loaded, call: &Call, live: &[LiveRows]) -> Vec<(Buffer, usize)> {
    let mut end = 0;
    let place = |live: &LiveRows| {
        let rows = loaded.buffer(call, live.place).slice(..call.rows * live.row_bytes);
        end += rows.len();
        (rows, end - rows.len())
    };
    live.iter().map(place).collect()
}

/// Follows the call's launches, and waits for them.
pub fn send(sender: &Loaded, call: &Call) -> Result<(), EngineError> {
    if let Some(outbox) = &sender.memory.outbox {
        for (rows, offset) in placed(sender, call, &sender.launch_list(call.mode).sends) {
            sender.device.copy(outbox.buffer().slice(offset..), rows)?;
        }
    }
    sender.synchronize()
}

/// Goes between preparing a step and running it. The sender is then free to run its next one.
pub fn receive(receiver: &Loaded, call: &Call, sender: &Loaded) -> Result<(), EngineError> {
    let Some(outbox) = &sender.memory.outbox else { return Ok(()) };
    for (rows, offset) in placed(receiver, call, &receiver.launch_list(call.mode).receives) {
        receiver.device.upload(rows, &outbox.bytes()[offset..][..rows.len()])?;
    }
    Ok(())
}
