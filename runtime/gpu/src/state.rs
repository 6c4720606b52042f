//! Reads and writes what carries a sequence from step to step: its pages and its fixed-size state.

use sinter_codegen::State;
use sinter_device::{Buffer, Device};
use sinter_engine::EngineError;

use crate::loaded::Loaded;

/// A sequence's fixed-size state, or a page, which has a part in each state of that kind in each stage.
pub struct StateParts<'a>(Vec<(&'a dyn Device, Buffer)>);

impl<'a> StateParts<'a> {
    pub fn of_sequence(stages: &[&'a Loaded], sequence: usize) -> Result<StateParts<'a>, EngineError> {
        let sequences = stages[0].limits.sequences;
        if sequence >= sequences {
            return Err(EngineError(format!("there is no sequence {sequence}; there are {sequences}")));
        }
        Ok(StateParts::of(stages, sequence, |state| matches!(state, State::PerSequence { .. })))
    }

    pub fn of_page(stages: &[&'a Loaded], page: u32) -> Result<StateParts<'a>, EngineError> {
        let pages = stages[0].limits.pages;
        if page as usize >= pages {
            return Err(EngineError(format!("there is no page {page}; there are {pages}")));
        }
        Ok(StateParts::of(stages, page as usize, |state| matches!(state, State::PerPage { .. })))
    }

    fn of(stages: &[&'a Loaded], index: usize, is_wanted: fn(&State) -> bool) -> StateParts<'a> {
        let mut parts = Vec::new();
        for Loaded { program, memory, device, .. } in stages {
            for (state, all) in program.states.iter().zip(&memory.states).filter(|(state, _)| is_wanted(state)) {
                let (State::PerSequence { bytes } | State::PerPage { bytes }) = *state;
                parts.push((&**device, all.entry(index, bytes)));
            }
        }
        StateParts(parts)
    }

    fn bytes(&self) -> usize {
        self.0.iter().map(|(_, part)| part.len()).sum()
    }

    pub fn read(&self) -> Result<Vec<u8>, EngineError> {
        let (mut bytes, mut offset) = (vec![0; self.bytes()], 0);
        for &(device, part) in &self.0 {
            device.download(&mut bytes[offset..][..part.len()], part)?;
            offset += part.len();
        }
        Ok(bytes)
    }

    pub fn write(&self, mut bytes: &[u8]) -> Result<(), EngineError> {
        if bytes.len() != self.bytes() {
            return Err(EngineError(format!("a copy of this state has {} bytes, not {}", self.bytes(), bytes.len())));
        }
        for stage in self.0.chunk_by(|a, b| std::ptr::addr_eq(a.0, b.0)) {
            let own = |&(_, part): &(_, Buffer)| Some((part, bytes.split_off(..part.len())?));
            stage[0].0.upload_all(&Vec::from_iter(stage.iter().filter_map(own)))?;
        }
        Ok(())
    }

    pub fn copy_from(&self, other: &StateParts) -> Result<(), EngineError> {
        let mut pairs = self.0.iter().zip(&other.0).filter(|(to, from)| to.1 != from.1);
        Ok(pairs.try_for_each(|(&(device, to), &(_, from))| device.copy(to, from))?)
    }
}
