//! The order in which a launch's blocks run. Its sizes have been checked.

use super::abi::Kernel;
use super::block::{Block, Failure};
use crate::Launch;

/// A thread that a wait lets through makes some call within this many turns.
const IDLE_TURNS: usize = 3;

/// Each block runs to its end, in a random order.
pub fn run_in_turn(block: &mut Block, kernel: Kernel, launch: &Launch) -> Result<(), Failure> {
    let [width, height] = launch.grid.map(u64::from);
    let blocks = width * height;
    // A prime above any block count makes the stride a permutation.
    let (mut index, stride) = (block.random() % blocks, ((1u64 << 61) - 1) % blocks);
    let mut is_ordered = !launch.dependent;
    for _ in 0..blocks {
        block.start(kernel, launch, [(index % width) as u32, (index / width) as u32]);
        run_until_idle(std::slice::from_mut(block))?;
        block.check_end(launch)?;
        is_ordered |= block.awaited_inputs;
        index = (index + stride) % blocks;
    }
    // A dependent launch that never waits would let the next launch overtake the one before it.
    if is_ordered { Ok(()) } else { Err(block.failure("the launch is dependent, but no block called pdl_wait()")) }
}

/// Each block runs as far as it can, and then gives way. There is one in `blocks` for each of the grid's.
pub fn run_together(blocks: &mut [Block], kernel: Kernel, launch: &Launch) -> Result<(), Failure> {
    blocks.iter_mut().zip(0..).for_each(|(block, x)| block.start(kernel, launch, [x, 0]));
    run_until_idle(blocks)?;
    blocks.iter().try_for_each(|block| block.check_end(launch))
}

fn run_until_idle(blocks: &mut [Block]) -> Result<(), Failure> {
    loop {
        let (first, mut has_moved) = (blocks[0].random() as usize, false);
        for turn in 0..blocks.len() {
            let (block, mut idle_turns) = (&mut blocks[(first + turn) % blocks.len()], 0);
            while block.has_live_threads() && idle_turns < IDLE_TURNS {
                idle_turns = if block.resume()? { 0 } else { idle_turns + 1 };
                has_moved |= idle_turns == 0;
            }
        }
        if !has_moved {
            return Ok(());
        }
    }
}
