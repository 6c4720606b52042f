//! An executor whose logits are a hash of whatever its pages and state hold, so any slip in their accounting shows.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};

use crate::sampling::{random_bits, sample};
use crate::store::HeapStore;
use crate::{EngineError, Executor, Limits, Sampled, Span, StateCopies, Store, StoreSize, check_step};

pub const VOCABULARY: usize = 40;
/// Tokens that make a step fail, panic, or give logits that are not numbers. The mock never generates them.
pub const FAILS: u32 = 37;
pub const PANICS: u32 = 38;
pub const POISONS: u32 = 39;

/// The sequence, start and end of each span of each step.
pub type Steps = Arc<Mutex<Vec<Vec<(usize, usize, usize)>>>>;

pub struct Mock {
    pub limits: Limits,
    pages: Vec<u32>,
    /// The pages that its store holds.
    pub spill_pages: usize,
    /// A running hash for each sequence, if the mock has fixed-size state.
    hashes: Option<Vec<u64>>,
    rows: Vec<Vec<f32>>,
    pub steps: Steps,
    /// Each step waits for a message, or for the sender to go.
    pub gate: Option<Receiver<()>>,
    /// If it is given, the mock overlaps chunks, and notes here how many.
    pub overlaps: Option<Arc<Mutex<Vec<usize>>>>,
    /// The steps that must come next.
    promised: VecDeque<(usize, usize, usize)>,
}

fn hash(tokens: impl IntoIterator<Item = u32>) -> u64 {
    tokens.into_iter().fold(0, |hash, token| random_bits(hash, token.into()))
}

pub fn logits_after(tokens: &[u32]) -> Vec<f32> {
    let (hash, is_poisoned) = (hash(tokens.iter().copied()), tokens.contains(&POISONS));
    let logit =
        |token: u32| if token < FAILS { (random_bits(hash, token.into()) >> 44) as f32 / 262_144.0 } else { -1e3 };
    (0..VOCABULARY as u32).map(|token| if is_poisoned { f32::NAN } else { logit(token) }).collect()
}

impl Mock {
    pub fn new(sequences: usize, chunk_tokens: usize, pages: usize, has_fixed_state: bool) -> Mock {
        let limits = Limits {
            vocabulary: VOCABULARY,
            sequences,
            chunk_tokens,
            step_rows: chunk_tokens.max(sequences),
            decode_rows: 8,
            draft_rows: 0,
            context_tokens: 4096,
            page_tokens: 4,
            pages,
        };
        let hashes = has_fixed_state.then(|| vec![1; sequences]);
        let pages = vec![0; 4 * pages];
        Mock {
            limits,
            pages,
            spill_pages: 0,
            hashes,
            rows: Vec::new(),
            steps: Steps::default(),
            gate: None,
            overlaps: None,
            promised: VecDeque::new(),
        }
    }
}

impl Executor for Mock {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn step(&mut self, spans: &[Span]) -> Result<Vec<Sampled>, EngineError> {
        self.steps
            .lock()
            .unwrap()
            .push(spans.iter().map(|span| (span.sequence, span.start, span.tokens.len())).collect());
        if let Some(next) = self.promised.pop_front() {
            assert_eq!(self.steps.lock().unwrap().last().unwrap(), &[next]);
        }
        let _ = self.gate.as_ref().map(Receiver::recv);
        self.rows.clear();
        check_step(spans, &self.limits).unwrap();
        let pages = &mut self.pages;
        let mut sampled = Vec::new();
        for span in spans {
            assert!(!span.tokens.contains(&PANICS), "a bug in the executor");
            if span.tokens.contains(&FAILS) {
                return Err(EngineError("the device is lost".into()));
            }
            let place = |position: usize| span.pages[position / 4] as usize * 4 + position % 4;
            for position in span.start..span.tokens.len() {
                pages[place(position)] = span.tokens[position];
                let held: Vec<u32> = (0..=position).map(|position| pages[place(position)]).collect();
                if let Some(hashes) = &mut self.hashes {
                    let before = if position == 0 { 0 } else { hashes[span.sequence] };
                    hashes[span.sequence] = random_bits(before, span.tokens[position].into());
                    assert_eq!(hashes[span.sequence], hash(held.iter().copied()), "the state is another sequence's");
                }
                self.rows.push(logits_after(&held));
            }
            sampled.push(
                sample(self.rows.last().unwrap(), span.sampling, span.tokens.len() - 1).unwrap_or(u32::MAX).into(),
            );
        }
        Ok(sampled)
    }

    fn overlap_chunks(&mut self, span: &Span) -> bool {
        let (Some(overlaps), end, chunk) = (&self.overlaps, span.tokens.len(), self.limits.chunk_tokens) else {
            return false;
        };
        self.promised
            .extend((span.start..end).step_by(chunk).map(|start| (span.sequence, start, end.min(start + chunk))));
        overlaps.lock().unwrap().push(self.promised.len());
        true
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>, EngineError> {
        Ok(self.rows[row].clone())
    }
}

impl StateCopies for Mock {
    fn snapshot(&mut self, sequence: usize) -> Result<Vec<u8>, EngineError> {
        assert!(self.promised.is_empty(), "some stages are ahead of the others");
        Ok(self.hashes.iter().flat_map(|hashes| hashes[sequence].to_le_bytes()).collect())
    }

    fn restore(&mut self, sequence: usize, snapshot: &[u8]) -> Result<(), EngineError> {
        if let Some(hashes) = &mut self.hashes {
            hashes[sequence] = u64::from_le_bytes(snapshot.try_into().unwrap());
        }
        Ok(())
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), EngineError> {
        self.pages.copy_within(4 * from as usize..4 * from as usize + 4, 4 * to as usize);
        Ok(())
    }

    fn read_page(&mut self, page: u32) -> Result<Vec<u8>, EngineError> {
        Ok(bytemuck::cast_slice(&self.pages[4 * page as usize..][..4]).to_vec())
    }

    fn write_page(&mut self, page: u32, bytes: &[u8]) -> Result<(), EngineError> {
        bytemuck::cast_slice_mut(&mut self.pages[4 * page as usize..][..4]).copy_from_slice(bytes);
        Ok(())
    }

    fn layout(&self) -> String {
        "mock".into()
    }

    fn open_store(&mut self, bytes: usize) -> Option<Box<dyn Store>> {
        let snapshots = StoreSize::within(bytes, self.snapshot(0).ok()?.len(), 0, 0);
        Some(Box::new(HeapStore::new(StoreSize { page_bytes: 16, pages: self.spill_pages, ..snapshots })))
    }
}
