//! Causal softmax attention over keys and values in pages or, for a window, in a ring.
//!
//! A page or a ring is `[kv_head, entry, size]` for each of the op's caches in turn, so that a head reads whole
//! stretches. A long run would overwrite what its first rows see, so a step's rows enter a ring after its last reader.

use sinter_ir::{Attention, Cache, CacheKind};

use super::Call;
use crate::state::{State, Step, ring_entries};
use crate::tensor::{Element, View};
use crate::vector::{add_rows, dot_rows, exponentiate};

/// Fewer would leave threads waiting for the last task.
const TASKS_PER_THREAD: usize = 2;
/// Each holds a score for every key.
const MAX_TASK_HEADS: usize = 8;

/// One of the op's caches, and this step's rows of its operand.
#[derive(Clone, Copy)]
struct Part<'a> {
    rows: View<'a, f32>,
    size: usize,
    entry_tokens: usize,
    is_ring: bool,
    /// The entries that a page or a ring has, and where the first lies in it.
    entries: usize,
    offset: usize,
}

impl Part<'_> {
    fn at(&self, head: usize, entry: usize) -> usize {
        self.offset + (head * self.entries + entry) * self.size
    }

    fn store(&self, index: usize, entry: usize, memory: &mut [f32]) {
        for (head, own) in self.rows.row(index).chunks_exact(self.size).enumerate() {
            memory[self.at(head, entry)..][..self.size].copy_from_slice(own);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Page(usize),
    SummaryPage(usize),
    /// By sequence.
    Ring(usize),
    /// One row of the step.
    Step,
}

/// Neighbouring entries that a row sees.
#[derive(Clone, Copy)]
struct Stretch {
    source: Source,
    first: usize,
    entries: usize,
}

pub(super) fn run(call: Call, op: &Attention, state: &mut State, out: &mut [f32]) {
    let Call { isa, pool, graph, step, .. } = call;
    let (caches, query) = (sinter_ir::Definition::state(op, graph).caches, call.view::<f32>(op.query));
    let (heads, kv_heads) = (graph.node(op.query).shape[0], graph.node(op.key).shape[0]);
    let parts = lay_out(call, &caches, kv_heads);
    let part = |kind| caches.iter().position(|cache| cache.kind == kind).map_or(parts[0], |at| parts[at]);
    let [keys, values, summaries] = [CacheKind::Keys, CacheKind::Values, CacheKind::Summaries].map(part);
    let ring_floats = state.ring_floats();
    for own in parts.iter().filter(|own| !own.is_ring && call.sharing.is_first) {
        for (index, &row) in step.rows.iter().enumerate() {
            if (row.position + 1).is_multiple_of(own.entry_tokens) {
                let (page, place) = step.locate(row, row.position);
                own.store(index, place / own.entry_tokens, state.paged.page_mut(page));
            }
        }
    }

    let (pages, rings) = (&state.paged.pages, f32::of(&state.fixed));
    let entries_of = |own: &Part<'_>, stretch: &Stretch, head: usize, visit: &mut dyn FnMut(&[f32])| {
        let at = own.at(head, stretch.first);
        visit(match stretch.source {
            Source::Page(page) => &pages[page][at..],
            Source::SummaryPage(page) => &pages[page][summaries.at(head, stretch.first)..],
            Source::Ring(sequence) => &rings[sequence * ring_floats + at..],
            Source::Step => &own.rows.row(stretch.first)[head * own.size..],
        })
    };
    let stretches = Vec::from_iter((0..step.rows.len()).map(|index| visible(call, op, &keys, index)));
    let seen = |index: usize| stretches[index].iter().map(|stretch| stretch.entries).sum::<usize>();
    let (sinks, value_size) = (op.sinks.map(|sinks| call.view::<f32>(sinks)), out.len() / step.rows.len() / heads);
    // A task's heads share keys and values, which the first then brings into the cache for the others.
    let is_possible = |count: &usize| (heads / kv_heads).is_multiple_of(*count);
    let most_heads = step.rows.len() * heads / (TASKS_PER_THREAD * pool.threads());
    let task_heads = (1..=most_heads.min(MAX_TASK_HEADS)).rfind(is_possible).unwrap_or(1);
    let cost = (0..step.rows.len()).map(seen).max().unwrap_or(1) * keys.size * task_heads;
    pool.fill(out, task_heads * value_size, cost, |task, out| {
        let (index, first_head) = (task * task_heads / heads, task * task_heads % heads);
        let (queries, kv_head) = (&query.row(index)[first_head * keys.size..], first_head / (heads / kv_heads));
        let (mut scores, mut done) = (vec![vec![0.0; seen(index)]; task_heads], 0);
        for stretch in &stretches[index] {
            for (scores, query) in scores.iter_mut().zip(queries.chunks_exact(keys.size)) {
                let scores = &mut scores[done..][..stretch.entries];
                entries_of(&keys, stretch, kv_head, &mut |entries| dot_rows(isa, query, entries, scores));
            }
            done += stretch.entries;
        }
        let totals = Vec::from_iter(scores.iter_mut().zip(first_head..).map(|(scores, head)| {
            scores.iter_mut().for_each(|score| *score *= op.scale);
            if let Some(cap) = op.soft_cap {
                scores.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
            }
            scores.extend(sinks.map(|sinks| sinks.row(index)[head]));
            exponentiate(isa, scores, 1.0)
        }));
        let (mut sums, mut done) = (vec![0.0; task_heads * values.size], 0);
        for stretch in &stretches[index] {
            for (scores, sums) in scores.iter().zip(sums.chunks_exact_mut(values.size)) {
                let weights = &scores[done..][..stretch.entries];
                entries_of(&values, stretch, kv_head, &mut |entries| add_rows(isa, weights, entries, sums));
            }
            done += stretch.entries;
        }
        // Latent values are the start of each key, and the rest of the sums is dropped.
        for ((out, sums), total) in out.chunks_exact_mut(value_size).zip(sums.chunks_exact(values.size)).zip(totals) {
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / total);
        }
    });

    for own in parts.iter().filter(|own| own.is_ring && call.sharing.is_last) {
        for (index, row) in step.rows.iter().enumerate() {
            let ring = &mut f32::of_mut(&mut state.fixed)[step.runs[row.run].sequence * ring_floats..];
            own.store(index, row.position % own.entries, ring);
        }
    }
}

fn lay_out<'a>(call: Call<'a>, caches: &[Cache], kv_heads: usize) -> Vec<Part<'a>> {
    let (Step { page_tokens, context_tokens, .. }, mut offsets) = (call.step, [0; 2]);
    let part = |cache: &Cache| {
        let (rows, ring) = (call.view(cache.operand), ring_entries(cache, context_tokens));
        let (entries, end) =
            (ring.unwrap_or(page_tokens.div_ceil(cache.entry_tokens)), &mut offsets[usize::from(ring.is_some())]);
        let offset = std::mem::replace(end, *end + entries * rows.width);
        let size = rows.width / kv_heads;
        Part { rows, size, entry_tokens: cache.entry_tokens, is_ring: ring.is_some(), entries, offset }
    };
    caches.iter().map(part).collect()
}

/// The entries that a row of the step sees.
fn visible(call: Call, op: &Attention, keys: &Part, index: usize) -> Vec<Stretch> {
    let (step, mut stretches) = (call.step, Vec::<Stretch>::new());
    let (row, run) = (step.rows[index], step.runs[step.rows[index].run]);
    let mut see = |source, first, entries| match stretches.last_mut() {
        Some(last) if source != Source::Step && (last.source, last.first + last.entries) == (source, first) => {
            last.entries += entries
        }
        _ => stretches.push(Stretch { source, first, entries }),
    };
    let (end, mut runs) = (row.position + 1, Vec::new());
    let listed = op.blocks.map(|blocks| call.view::<i64>(blocks).row(index));
    let listed = listed.map(|blocks| Vec::from_iter(blocks.iter().filter_map(|&block| usize::try_from(block).ok())));
    let mut recent = op.window_start(row.position)..end;
    if let Some(size) = op.summaries.map(|summaries| summaries.block_tokens) {
        for block in listed.unwrap_or_else(|| (0..end / size).collect()) {
            let (page, place) = step.locate(row, (block + 1) * size - 1);
            see(Source::SummaryPage(page), place / size, 1);
        }
    } else if let Some((listed, size)) = listed.zip(op.selection(call.graph).map(|blocks| blocks.block_tokens)) {
        runs.extend(listed.into_iter().map(|block| block * size..(block + 1) * size));
        recent.start = end - end % size;
    }
    for mut positions in runs.into_iter().chain([recent]) {
        while !positions.is_empty() {
            let (position, in_ring) = (positions.start, positions.start % keys.entries);
            let (source, first, room) = if !keys.is_ring {
                let (page, place) = step.locate(row, position);
                (Source::Page(page), place, step.page_tokens - place)
            } else if position < run.start {
                (Source::Ring(run.sequence), in_ring, (keys.entries - in_ring).min(run.start - position))
            } else {
                (Source::Step, index - (row.position - position), 1)
            };
            see(source, first, room.min(positions.len()));
            positions.start += room;
        }
    }
    stretches
}
