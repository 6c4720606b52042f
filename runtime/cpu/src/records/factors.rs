//! Evaluates a scheme's scale or offset for a few records at a time.
//!
//! The formula becomes a short list of steps, each one loop over those records. A step reads a plane, applies the
//! constants next to it in the formula, and multiplies by the steps before. A plane that a span shares joins the step
//! beside it, so `d * (1 + 2 * s)` takes one.

use sinter_quant::{Affine, Binary, Formula, LANE_COLS, Layout, RECORD_LANES, SPAN_RECORDS, TILE_ROWS, Unary};

use super::fields::{Conversion, Fetch};
use crate::simd::{Isa, Line, Simd, vectorised};

/// The records whose factors are evaluated together. More would stop the flow of prefetches for too long.
pub(super) const BLOCK_RECORDS: usize = BLOCK_SPANS * SPAN_RECORDS;
const BLOCK_SPANS: usize = 2;
/// The most values that a factor has in a record: one for each 8 weights.
pub(super) const MAX_RECORD_VALUES: usize = 2 * 2 * RECORD_LANES;
pub(super) const BLOCK_VALUES: usize = BLOCK_RECORDS * MAX_RECORD_VALUES;
/// The most partial results of a formula that are alive at once.
pub(super) const MAX_DEPTH: usize = 4;

/// The order of a record's factors, which is `[run][half][entry]`.
pub(crate) struct Spread {
    /// 1, or 2 if the factors change after 8 of a lane's columns.
    pub runs: usize,
    /// The entries across a record's columns, as many as the finest section has. Coarser planes are repeated.
    pub groups: usize,
    /// By vector of lanes and half: the vector of a run that holds their factors, and each lane's place in that.
    pub picks: Vec<[(usize, Line); 2]>,
}

impl Spread {
    pub fn new(layout: &Layout, affine: &Affine, lanes: usize) -> Spread {
        let fields = affine.factor_planes().into_iter().filter_map(|plane| layout.field(plane));
        let groups = fields.map(|(section, _)| layout.sections[section].groups).fold(1, usize::max);
        let entries = TILE_ROWS / 2 * groups;
        let pick = |first: usize, half: usize| {
            let place = |lane: usize| half * entries + (first + lane % lanes) * entries / RECORD_LANES;
            (place(0) / lanes * lanes, Line::of_integers(|lane| place(lane) % lanes))
        };
        let picks = (0..RECORD_LANES).step_by(lanes).map(|first| [pick(first, 0), pick(first, 1)]).collect();
        Spread { runs: LANE_COLS / affine.run_cols, groups, picks }
    }

    /// From a sum for each of the four lanes of a row, those that the first four entries' offsets multiply.
    #[inline(always)]
    pub fn group_sums(groups: usize, [a, b, c, d]: [f32; 4]) -> [f32; 4] {
        match groups {
            1 => [(a + b) + (c + d); 4],
            2 => [a + b, c + d, a + b, c + d],
            _ => [a, b, c, d],
        }
    }

    #[inline(always)]
    pub fn run_values(&self) -> usize {
        TILE_ROWS * self.groups
    }

    #[inline(always)]
    pub fn record_values(&self) -> usize {
        self.runs * self.run_values()
    }
}

/// `slope * plane + intercept`.
#[derive(Clone, Copy)]
struct Term {
    plane: Option<usize>,
    slope: f32,
    intercept: f32,
}

impl Term {
    fn of(formula: &Formula) -> Option<Term> {
        match formula {
            &Formula::Input(plane) => Some(Term { plane: Some(plane), slope: 1.0, intercept: 0.0 }),
            &Formula::Const(intercept) => Some(Term { plane: None, slope: 0.0, intercept }),
            Formula::Unary(Unary::Neg, x) => Some(Term::of(x)?.times(-1.0)),
            Formula::Unary(..) => None,
            Formula::Binary(op, a, b) => match (op, Term::of(a)?, Term::of(b)?) {
                (Binary::Mul, term, by @ Term { plane: None, .. })
                | (Binary::Mul, by @ Term { plane: None, .. }, term) => Some(term.times(by.intercept)),
                (Binary::Add | Binary::Sub, a, b) if a.plane.is_none() || b.plane.is_none() => {
                    let b = if *op == Binary::Sub { b.times(-1.0) } else { b };
                    Some(Term {
                        plane: a.plane.or(b.plane),
                        slope: a.slope + b.slope,
                        intercept: a.intercept + b.intercept,
                    })
                }
                _ => None,
            },
        }
    }

    fn times(self, factor: f32) -> Term {
        Term { slope: self.slope * factor, intercept: self.intercept * factor, ..self }
    }
}

struct Read {
    term: Term,
    /// One for each vector of a record's values, or of a tile's rows if the plane is shared.
    fetches: Vec<Fetch>,
    width: u32,
    conversion: Conversion,
    table: Vec<f32>,
}

enum Step {
    /// The product of a plane that a span shares and one that each record has, of which either may be missing.
    /// It multiplies the partial result, or replaces it.
    Read {
        shared: Option<Read>,
        own: Option<Read>,
        multiplies: bool,
    },
    Fill(f32),
    /// Combines the partial result with the next deeper one.
    Merge(Binary),
}

pub(crate) struct Factor {
    /// Each with the depth of the partial result that it writes.
    steps: Vec<(usize, Step)>,
    /// For each vector of a record's values: the vector of rows that holds theirs, and each lane's place in that.
    rows: Vec<(usize, Line)>,
}

struct Builder<'a> {
    layout: &'a Layout,
    spread: &'a Spread,
    lanes: usize,
    steps: Vec<(usize, Step)>,
}

impl Builder<'_> {
    fn read(&self, term: Term, multiplies: bool) -> Option<Step> {
        let (number, field) = self.layout.field(term.plane?)?;
        let (section, plane) = (&self.layout.sections[number], &self.layout.planes[field.plane]);
        let (width, conversion) = (plane.elem.bits(), Conversion::of(plane)?);
        let (entries, values) = match section.is_shared {
            true => (TILE_ROWS / 2, TILE_ROWS),
            false => (self.spread.run_values() / 2, self.spread.record_values()),
        };
        let first_bit = |value: usize| {
            let entry = value % entries * (TILE_ROWS / 2 * section.groups) / entries;
            entry * section.entry_bits + field.bit(value / entries % 2, value / entries / 2 * 8)
        };
        let fetch = |first| Fetch::new(self.layout, section, self.lanes, width, &|lane| first_bit(first + lane));
        let table_len = if conversion == Conversion::LookedUp { 1 << width } else { 0 };
        let read = Some(Read {
            term: Term { slope: term.slope * conversion.factor(), ..term },
            fetches: (0..values).step_by(self.lanes).map(fetch).collect::<Option<_>>()?,
            width: width as u32,
            conversion,
            table: (0..table_len).map(|element| plane.value(element, 0)).collect(),
        });
        let (shared, own) = if section.is_shared { (read, None) } else { (None, read) };
        Some(Step::Read { shared, own, multiplies })
    }

    /// Adds the steps for `factor` times the formula.
    fn add(&mut self, formula: &Formula, factor: f32, depth: usize) -> Option<()> {
        (depth < MAX_DEPTH).then_some(())?;
        let step = match (Term::of(formula), formula) {
            (Some(Term { plane: None, intercept, .. }), _) => Step::Fill(factor * intercept),
            (Some(term), _) => self.read(term.times(factor), false)?,
            (_, Formula::Unary(Unary::Neg, x)) => return self.add(x, -factor, depth),
            (_, Formula::Binary(op @ (Binary::Add | Binary::Sub | Binary::Mul | Binary::Div), a, b)) => {
                match (op, Term::of(b)) {
                    (Binary::Mul, Some(Term { plane: None, intercept, .. })) => {
                        return self.add(a, factor * intercept, depth);
                    }
                    (Binary::Mul, Some(term)) => {
                        self.add(a, factor, depth)?;
                        self.read(term, true)?
                    }
                    _ => {
                        self.add(a, factor, depth)?;
                        self.add(b, if matches!(op, Binary::Add | Binary::Sub) { factor } else { 1.0 }, depth + 1)?;
                        Step::Merge(*op)
                    }
                }
            }
            _ => return None,
        };
        self.push(depth, step);
        Some(())
    }

    /// A read joins the one before it if that has room.
    fn push(&mut self, depth: usize, step: Step) {
        match (self.steps.last_mut(), step) {
            (
                Some((at, Step::Read { shared: free @ None, .. })),
                Step::Read { shared: read @ Some(_), multiplies: true, .. },
            )
            | (
                Some((at, Step::Read { own: free @ None, .. })),
                Step::Read { own: read @ Some(_), multiplies: true, .. },
            ) if *at == depth => {
                *free = read;
            }
            (_, step) => self.steps.push((depth, step)),
        }
    }
}

impl Factor {
    /// `None` if the formula is more than arithmetic, or too deep.
    pub(super) fn new(layout: &Layout, spread: &Spread, lanes: usize, formula: &Formula) -> Option<Factor> {
        let mut builder = Builder { layout, spread, lanes, steps: Vec::new() };
        builder.add(formula, 1.0, 0)?;
        let row = |value: usize| value / spread.groups % TILE_ROWS;
        let pick = |first| (row(first) / lanes * lanes, Line::of_integers(|lane| row(first + lane % lanes) % lanes));
        Some(Factor { steps: builder.steps, rows: (0..spread.record_values()).step_by(lanes).map(pick).collect() })
    }

    /// Writes the values to `out`, as `[record][value]`.
    ///
    /// # Safety
    /// The factor was made for the records' layout and this instruction set, and `out` has room for `MAX_DEPTH` times
    /// `BLOCK_VALUES`.
    #[inline(always)]
    pub(super) unsafe fn evaluate(&self, isa: Isa, records: &Records, out: *mut f32) {
        run_steps(isa, self, records, out);
    }
}

/// Up to `BLOCK_RECORDS` whole records from the start of a span.
#[derive(Clone, Copy)]
pub(crate) struct Records {
    first: *const u8,
    pub(super) count: usize,
    own_bytes: usize,
    shared_bytes: usize,
}

impl Records {
    pub(super) fn new(layout: &Layout, first: *const u8, count: usize) -> Records {
        Records { first, count, own_bytes: layout.own_bytes, shared_bytes: layout.shared_bytes() }
    }

    #[inline(always)]
    pub(super) fn at(&self, record: usize) -> *const u8 {
        self.first.wrapping_add(record * self.own_bytes + record / SPAN_RECORDS * self.shared_bytes)
    }
}

/// A term for each row of a tile, in each of the block's spans. A short block repeats its last span.
#[inline(always)]
unsafe fn read_rows<S: Simd>(read: &Read, conversion: Conversion, records: Records, out: &mut [Line; BLOCK_SPANS]) {
    let mut ends = [records.first; BLOCK_SPANS];
    for (span, end) in ends.iter_mut().enumerate() {
        *end = records.at(records.count.min((span + 1) * SPAN_RECORDS) - 1);
    }
    let (slope, intercept) = (S::splat(read.term.slope), S::splat(read.term.intercept));
    for (vector, fetch) in read.fetches[..TILE_ROWS / S::LANES].iter().enumerate() {
        // SAFETY: a shared section implies whole spans, and a line has room for the rows.
        unsafe {
            for (top, out) in fetch.tops::<S, BLOCK_SPANS>(ends).into_iter().zip(&mut *out) {
                let terms = conversion.values::<S>(top, read.width, &read.table).mul_add(slope, intercept);
                terms.store(out.0.as_mut_ptr().add(vector * S::LANES));
            }
        }
    }
}

/// A `Step::Read`, whose shared plane is in `rows`. `own` comes with its conversion as a constant, so that the loops
/// have no choice left to make. A last, partial span is filled up with its last record.
#[inline(always)]
unsafe fn run_read<S: Simd>(
    factor: &Factor,
    (rows, own, multiplies): (&[Line; BLOCK_SPANS], Option<(&Read, Conversion)>, bool),
    records: Records,
    out: *mut f32,
) {
    let record_values = factor.rows.len() * S::LANES;
    let Term { slope, intercept, .. } = own.map_or(Term { plane: None, slope: 0.0, intercept: 1.0 }, |own| own.0.term);
    let (width, table) = own.map_or((0, &[][..]), |own| (own.0.width, &own.0.table));
    for (first, rows) in (0..records.count).step_by(SPAN_RECORDS).zip(rows) {
        let mut span = [records.first; SPAN_RECORDS];
        for (at, record) in span.iter_mut().enumerate() {
            *record = records.at(first).wrapping_add(at.min(records.count - 1 - first) * records.own_bytes);
        }
        // SAFETY: the caller provides the records and the room, and `own` has a fetch for each vector.
        unsafe {
            for (vector, (first_row, places)) in factor.rows.iter().enumerate() {
                let by = places.load::<S>().pick(rows.0.as_ptr().add(*first_row));
                let mut values = [by; SPAN_RECORDS];
                if let Some((own, conversion)) = own {
                    let (slope, intercept) = (by.mul(S::splat(slope)), by.mul(S::splat(intercept)));
                    for (value, top) in
                        values.iter_mut().zip(own.fetches.get_unchecked(vector).tops::<S, SPAN_RECORDS>(span))
                    {
                        *value = conversion.values::<S>(top, width, table).mul_add(slope, intercept);
                    }
                }
                for (record, value) in (first..).zip(values) {
                    let out = out.add(record * record_values + vector * S::LANES);
                    if multiplies { value.mul(S::load(out)) } else { value }.store(out);
                }
            }
        }
    }
}

/// Nearly every shared scale is one, so it gets a loop of its own.
const F16: Conversion = Conversion::Narrow(5);

vectorised! {
    fn run_steps<S>(factor: &Factor, records: &Records, out: *mut f32) {
        let len = records.count.next_multiple_of(SPAN_RECORDS) * factor.rows.len() * S::LANES;
        for (depth, step) in &factor.steps {
            // SAFETY: `evaluate`'s caller provides the records and the room, and a step reads only what an earlier one wrote.
            unsafe {
                let out = out.add(depth * BLOCK_VALUES);
                match step {
                    Step::Read { shared, own, multiplies } => {
                        let mut rows = [Line([1.0; TILE_ROWS]); BLOCK_SPANS];
                        match shared.as_ref().map(|shared| (shared, shared.conversion)) {
                            Some((shared, F16)) => read_rows::<S>(shared, F16, *records, &mut rows),
                            Some((shared, conversion)) => read_rows::<S>(shared, conversion, *records, &mut rows),
                            None => {}
                        }
                        macro_rules! read {
                            ($own:expr) => { run_read::<S>(factor, (&rows, $own, *multiplies), *records, out) };
                        }
                        match own.as_ref().map(|own| (own, own.conversion)) {
                            Some((own, Conversion::Unsigned)) => read!(Some((own, Conversion::Unsigned))),
                            Some((own, Conversion::Signed)) => read!(Some((own, Conversion::Signed))),
                            Some((own, Conversion::Narrow(exp))) => read!(Some((own, Conversion::Narrow(exp)))),
                            other => read!(other),
                        }
                    }
                    Step::Fill(value) => (0..len).for_each(|at| out.add(at).write(*value)),
                    Step::Merge(op) => {
                        let others = std::slice::from_raw_parts(out.add(BLOCK_VALUES), len);
                        let pairs = std::slice::from_raw_parts_mut(out, len).iter_mut().zip(others);
                        match op {
                            Binary::Add => pairs.for_each(|(a, b)| *a += b),
                            Binary::Sub => pairs.for_each(|(a, b)| *a -= b),
                            Binary::Mul => pairs.for_each(|(a, b)| *a *= b),
                            _ => pairs.for_each(|(a, b)| *a /= b),
                        }
                    }
                }
            }
        }
    }
}
