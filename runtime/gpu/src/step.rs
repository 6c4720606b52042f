//! What the host sends for a step: the tables of `abi::Step`, and the rows of streamed tables that its tokens need.

use sinter_codegen::abi::{Row, Sampling, SpanRows, StepTables};
use sinter_codegen::{Covers, DECODE_ROWS, LaunchList, MAX_WIDE_ROWS, Program, StagedRows};
use sinter_engine::Span;
use sinter_weights::Model;

use crate::allocation::ALIGN;

/// Names a launch list of the text model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    Single,
    Batch,
    /// As `Batch`, for more sequences. Only a program for that many has it.
    Wide,
    /// As `Batch`, but with drafts. Only a program that drafts has it.
    Verify,
    /// Any spans, up to the input of the head.
    Prefill,
    /// As `Prefill`, for more rows, in an arena that is borrowed from the expert cache.
    LongPrefill,
    /// As `Prefill`, for few rows. Only a program whose experts are all resident has it.
    ShortPrefill,
    Head,
}

impl Mode {
    pub const ALL: [Mode; 8] = [
        Mode::Single,
        Mode::Batch,
        Mode::Wide,
        Mode::Verify,
        Mode::Prefill,
        Mode::LongPrefill,
        Mode::ShortPrefill,
        Mode::Head,
    ];

    /// The smallest bucket of rows that can run the spans.
    pub fn of(spans: &[Span], program: &Program) -> Mode {
        let rows: usize = spans.iter().map(Span::rows).sum();
        let decodes = rows <= DECODE_ROWS && spans.iter().all(|span| span.rows() == 1 || span.drafts.is_some());
        let holds = |mode: Mode| mode.find(program).is_some_and(|launch_list| rows <= launch_list.max_rows);
        match rows {
            1 => Mode::Single,
            _ if decodes && rows == spans.len() => Mode::Batch,
            _ if decodes => Mode::Verify,
            _ if rows == spans.len() && holds(Mode::Wide) => Mode::Wide,
            _ if holds(Mode::ShortPrefill) => Mode::ShortPrefill,
            _ if holds(Mode::Prefill) => Mode::Prefill,
            _ => Mode::LongPrefill,
        }
    }

    pub fn is_prefill(self) -> bool {
        matches!(self, Mode::Prefill | Mode::LongPrefill | Mode::ShortPrefill)
    }

    /// `None` if the program lacks this mode.
    pub fn find(self, program: &Program) -> Option<&LaunchList> {
        match self {
            Mode::Single => Some(&program.single),
            Mode::Batch => Some(&program.batch),
            Mode::Wide => program.wide.as_ref(),
            Mode::ShortPrefill => program.short_prefill.as_ref(),
            Mode::Verify => program.verifying.as_ref(),
            Mode::Prefill => Some(&program.prefill),
            Mode::LongPrefill => program.other_prefill.as_ref(),
            Mode::Head => Some(&program.head),
        }
    }

    pub fn launch_list(self, program: &Program) -> &LaunchList {
        self.find(program).expect("the limits admit only steps that the program can run")
    }
}

/// The most that any step of a stage leaves for the next stage.
pub fn outbox_bytes(program: &Program) -> usize {
    let bytes = |own: &LaunchList| own.sends.iter().map(|live| own.max_rows * live.row_bytes).sum();
    Mode::ALL.iter().filter_map(|mode| mode.find(program)).map(bytes).max().unwrap_or(0)
}

/// Where a step's inputs lie in one block, so that one copy uploads them. It depends only on the count of rows, as a
/// captured graph needs.
pub struct InputLayout {
    /// The offset of each plane of each staged table.
    pub staged: Vec<Vec<usize>>,
    /// The room for the `abi::Step`, which comes first.
    pub step_bytes: usize,
    pub bytes: usize,
}

/// Enough for any step of this many rows. No launch list samples from more than `MAX_WIDE_ROWS`.
pub fn step_bytes(rows: usize) -> usize {
    StepTables::bytes(rows, rows, rows.min(MAX_WIDE_ROWS)).next_multiple_of(ALIGN)
}

impl InputLayout {
    pub fn new(model: &Model, staged: &[StagedRows], rows: usize) -> InputLayout {
        let step_bytes = step_bytes(rows);
        let mut bytes = step_bytes;
        let mut place = |length: usize| {
            let offset = bytes;
            bytes += length.next_multiple_of(ALIGN);
            offset
        };
        let offsets = staged.iter().map(|StagedRows { table, index }| {
            let (planes, cols) = (&model.weights.format(*table).planes, model.graph.matrix(*table).cols);
            planes.iter().map(|plane| place(rows * index.count() * plane.row_bytes(cols))).collect()
        });
        InputLayout { staged: offsets.collect(), step_bytes, bytes }
    }
}

/// The rows of a step, and its span table.
#[derive(Clone, Default)]
pub struct StepRows {
    pub rows: Vec<Row>,
    pub spans: Vec<SpanRows>,
}

impl StepRows {
    pub fn of(spans: &[Span]) -> StepRows {
        let (mut step, mut log_rows) = (StepRows::default(), 0);
        for span in spans {
            let (sequence, first_row, rows) = (span.sequence as i32, step.rows.len() as i32, span.rows() as i32);
            let row = |(&token, position): (&u32, usize)| Row {
                token: token as i32,
                position: position as i32,
                sequence,
                span_first_row: first_row,
            };
            step.rows.extend(span.tokens[span.start..].iter().zip(span.start..).map(row));
            let first_log_row = if span.drafts.is_some() { log_rows } else { -1 };
            log_rows += if span.drafts.is_some() { rows } else { 0 };
            step.spans.push(SpanRows { first_row, rows, first_log_row, padding: 0 });
        }
        step
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn with_drafts(&self) -> impl Iterator<Item = &SpanRows> {
        self.spans.iter().filter(|span| span.first_log_row >= 0)
    }

    pub fn tables<'a>(&'a self, samplings: &'a [Sampling]) -> StepTables<'a> {
        StepTables { rows: &self.rows, spans: &self.spans, samplings, detour: (0, 0) }
    }

    /// Writes a step for the sampler alone, with some of this step's rows in rising order. Penalties count the drafts
    /// before a row, so those rows come too: at most `MAX_DRAFTS` more than are sampled.
    pub fn write_for_sampler(&self, samplings: &[Sampling], out: &mut [u8]) {
        let (mut rows, mut own, mut end) = (Vec::<Row>::new(), Vec::new(), 0);
        for sampling in samplings {
            let (row, span_first_row) = (sampling.row, self.rows[sampling.row as usize].span_first_row);
            let first =
                if self.with_drafts().any(|span| span.first_row == span_first_row) { span_first_row } else { row };
            for earlier in first.max(end)..=row {
                rows.push(Row { span_first_row: rows.len() as i32 - (earlier - first), ..self.rows[earlier as usize] });
            }
            own.push(Sampling { row: rows.len() as i32 - 1, ..*sampling });
            end = row + 1;
        }
        StepTables { rows: &rows, samplings: &own, ..Default::default() }.write(out);
    }
}

/// For each run of a launch: its first row, and how many rows or spans its grid is for.
pub fn covered(covers: Covers, rows: usize, spans: &[SpanRows]) -> Vec<(usize, usize)> {
    let decodes = |span: &SpanRows| span.rows == 1 || span.first_log_row >= 0;
    let rows_of =
        |run: &[SpanRows]| (run[0].first_row as usize, run.iter().map(|span| span.rows as usize).sum::<usize>());
    match covers {
        Covers::Step => vec![(0, rows)],
        Covers::DecodingSpans if !spans.iter().any(decodes) => Vec::new(),
        Covers::Spans | Covers::DecodingSpans => vec![(0, spans.len())],
        Covers::EachChunk => spans.chunks(1).filter(|span| !decodes(&span[0])).map(rows_of).collect(),
        Covers::DecodingRows(max_rows) => {
            let runs = spans.chunk_by(|a, b| decodes(a) == decodes(b)).filter(|run| decodes(&run[0])).map(rows_of);
            let pieces = |(first, rows): (usize, usize)| {
                (0..rows).step_by(max_rows).map(move |done| (first + done, max_rows.min(rows - done)))
            };
            runs.flat_map(pieces).collect()
        }
    }
}

/// A `Sampling` without logit processors for each of the spans' `Span::sampled_rows`.
pub fn plain_samplings(spans: &[Span]) -> Vec<Sampling> {
    let (mut samplings, mut end) = (Vec::new(), 0);
    for span in spans {
        end += span.rows();
        let sampling = |row: usize| Sampling { params: span.sampling, row: row as i32, ..Default::default() };
        samplings.extend((end - span.sampled_rows()..end).map(sampling));
    }
    samplings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_and_decoding_rows_are_each_covered_once() {
        let span = |rows: usize| Span::new(0, &[0; 9][..rows], 0, &[]);
        let step = StepRows::of(&[span(1), span(4).with_drafts(0), span(9), span(2), span(1)]);
        let runs = |covers| covered(covers, step.len(), &step.spans);
        assert_eq!(runs(Covers::EachChunk), [(5, 9), (14, 2)]);
        assert_eq!(runs(Covers::DecodingRows(3)), [(0, 3), (3, 2), (16, 1)]);
        assert_eq!([runs(Covers::Step), runs(Covers::DecodingSpans)], [[(0, 17)], [(0, 5)]]);

        // A lone chunk runs no kernel for decoding.
        let alone = StepRows::of(&[span(9)]).spans;
        assert!([Covers::DecodingSpans, Covers::DecodingRows(3)].iter().all(|&own| covered(own, 9, &alone).is_empty()));
    }
}
