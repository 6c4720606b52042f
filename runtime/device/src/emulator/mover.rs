//! A `Mover` whose targets hold poison from a move's start until the host has seen it finish.

use std::collections::VecDeque;
use std::time::Instant;

use super::abi::POISON;
use crate::error::Result;
use crate::{MAX_MOVES, Mover, Transfer};

/// The bytes that a fetch displaces, with the address where they go.
type Displaced = (u64, Vec<u8>);

#[derive(Default)]
pub struct EmulatedMover {
    moves: VecDeque<(Transfer, Option<Displaced>)>,
}

impl Mover for EmulatedMover {
    fn start(&mut self, write_back: Option<Transfer>, fetch: Transfer) -> Result<()> {
        assert!(self.moves.len() < MAX_MOVES, "too many moves are under way");
        let save = |Transfer { to, from }| {
            let to = to.holding(from.len())?;
            // SAFETY: the emulator's addresses are the host's, and `Device::mover` requires that they stay allocated.
            unsafe {
                (to as *mut u8).write_bytes(POISON, from.len());
                Ok((to, std::slice::from_raw_parts(from.address() as *const u8, from.len()).to_vec()))
            }
        };
        let saved = write_back.map(save).transpose()?;
        // SAFETY: as above.
        unsafe { (fetch.to.holding(fetch.from.len())? as *mut u8).write_bytes(POISON, fetch.from.len()) };
        self.moves.push_back((fetch, saved));
        Ok(())
    }

    fn finished(&mut self) -> Result<Option<f64>> {
        let (started, (Transfer { to, from }, saved)) = (Instant::now(), self.moves.pop_front().expect("a move began"));
        // SAFETY: as in `start`, which checked the lengths.
        unsafe {
            saved.iter().for_each(|(to, bytes)| (*to as *mut u8).copy_from(bytes.as_ptr(), bytes.len()));
            (to.address() as *mut u8).copy_from(from.address() as *const u8, from.len());
        }
        Ok(Some(started.elapsed().as_secs_f64()))
    }
}
