//! A schedule as text, a launch at a time.

use std::fmt::{self, Display, Formatter};

use super::Schedule;
use super::kernel::{ExpertCopy, FusionPart, FusionSchedule, GemvInput, Kernel, Matmul, Part, Rows, flags};
use super::launch::{Covers, Grid, Launch, LaunchList};
use super::memory::Arg;

impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for (name, list) in self.lists() {
            writeln!(f, "{name}: {list}")?;
        }
        if let Some((_, drafting)) = &self.speculation {
            write!(f, "recall:\n   0 {}", drafting.recall)?;
        }
        Ok(())
    }
}

impl Display for LaunchList {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "rows <= {}, arena of {} bytes", self.max_rows, self.arena_bytes)?;
        self.persistent.iter().try_for_each(|kernel| writeln!(f, "     {kernel:?}"))?;
        for (at, launch) in self.launches.iter().enumerate() {
            self.cuts.iter().filter(|cut| cut.launch == at).try_for_each(|_| writeln!(f, "     cut"))?;
            write!(f, "{at:4} {launch}")?;
        }
        if !self.commit.is_empty() {
            writeln!(f, "commit of up to {} logged rows:", self.log_rows)?;
        }
        self.commit.iter().enumerate().try_for_each(|(at, launch)| write!(f, "{at:4} {launch}"))
    }
}

impl Display for Launch {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Launch { name, grid, threads, resident_blocks, shared_bytes, join, release, waits_for, .. } = self;
        writeln!(f, "{name}: {}{}", self.kernel.label(), flags(&[(self.is_task, "a task")]))?;
        let mut lines = vec![
            format!("grid {grid}, {threads} threads, {resident_blocks} resident, {shared_bytes} shared bytes"),
            format!("join {join:?}, release {release:?}, waits for {waits_for:?}"),
        ];
        lines.extend((self.covers != Covers::Step).then(|| format!("covers {:?}", self.covers)));
        for (verb, is_written) in [("reads", false), ("writes", true)] {
            let buffers = self.bindings.buffers.iter().filter(|(_, bound)| bound.is_written == is_written);
            let buffers = Vec::from_iter(buffers.map(|(id, bound)| match bound.place {
                Arg::Arena(offset) => format!("%{} at {offset}", id.0),
                place => format!("%{} in {place:?}", id.0),
            }));
            lines.extend((!buffers.is_empty()).then(|| format!("{verb} {}", buffers.join(", "))));
        }
        lines.extend(describe(&self.kernel));
        lines.iter().try_for_each(|line| writeln!(f, "       {line}"))
    }
}

impl Display for Grid {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let unless =
            |neutral, sign, number: usize| if number == neutral { String::new() } else { format!(" {sign} {number}") };
        match (self.y_per_row, self.y_rows_per_block, self.y_extra) {
            (0, _, y) => write!(f, "{} x {y}", self.x),
            (1, 1, 0) => write!(f, "{} x rows", self.x),
            (times, per, extra) => {
                write!(
                    f,
                    "{} x (rows{}{}{})",
                    self.x,
                    unless(1, '*', times),
                    unless(1, '/', per),
                    unless(0, '+', extra)
                )
            }
        }
    }
}

impl Display for Part {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.rows {
            Rows::AlongX(rows) | Rows::InGroup(rows) => write!(f, "{} blocks for each of {rows} rows", self.blocks),
            Rows::RunsAlongY(rows) => write!(f, "{} blocks for every {rows} rows", self.blocks),
            _ => write!(f, "{} blocks", self.blocks),
        }
    }
}

impl Display for FusionSchedule {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (groups, lanes, levels) = (self.fusion.groups(), self.fusion.lanes(), self.levels.iter().max());
        write!(f, "{groups} x {lanes}, team {}, runs {:?}", self.team, &self.runs[1..])?;
        write!(f, ", {} levels", levels.map_or(0, |last| last + 1))?;
        let mut taps = Vec::from_iter(self.taps.values());
        taps.dedup();
        if taps.is_empty() { Ok(()) } else { write!(f, ", taps {taps:?}") }
    }
}

impl Display for FusionPart {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "fusion: {}, {}", self.part, self.schedule)?;
        self.ringless_from.map_or(Ok(()), |row| write!(f, ", no ring from row {row}"))
    }
}

impl Display for ExpertCopy {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let ExpertCopy { blocks, loads_in_flight, bytes } = self;
        write!(f, "copies bytes {bytes:?} of each miss: {blocks} blocks, {loads_in_flight} loads in flight")
    }
}

impl Display for Matmul {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "matmul {}, {} tiles", self.name, self.tiles.len())?;
        if self.heads > 1 {
            write!(f, ", {} heads", self.heads)?;
        }
        self.route.as_ref().map_or(Ok(()), |route| {
            write!(f, ", route %{} into {:?}{}", route.buffer.0, route.bank, flags(&[(route.is_cached, "cached")]))
        })
    }
}

/// The lines that are particular to a kernel's family.
fn describe(kernel: &Kernel) -> Vec<String> {
    let of_fusions = |fusions: &[FusionPart]| Vec::from_iter(fusions.iter().map(FusionPart::to_string));
    match kernel {
        Kernel::Fusions(fusions) => of_fusions(fusions),
        Kernel::Gemv(gemv) => {
            let mut lines = Vec::from_iter(gemv.awaits_copies.then(|| "awaits the copies of experts".to_owned()));
            lines.extend(gemv.copy.iter().map(ExpertCopy::to_string).chain(of_fusions(&gemv.fusions)));
            for own in &gemv.matmuls {
                let flags = flags(&[
                    (own.early_weights, "early weights"),
                    (own.early_epilogue, "early epilogue"),
                    (own.only_last_rows, "only last rows"),
                    (own.scaled_sums.is_some(), "scales its sums"),
                    (own.matmul.cpu.is_some(), "may take the CPU's sums"),
                ]);
                lines.extend([format!("{}: {}{flags}", own.matmul, own.part), format!("  {:?}", own.tiling)]);
                if let GemvInput::Prologue(prologue) = &own.input {
                    lines.push(format!("  prologue {prologue}"));
                }
                lines.extend(own.tails.iter().map(|tail| format!("  tail {tail}")));
            }
            lines
        }
        Kernel::Gemm(gemm) => {
            let parts = gemm.matmuls.iter();
            let parts = parts.flat_map(|own| [format!("{}: {}", own.matmul, own.part), format!("  {:?}", own.tiling)]);
            [format!("{} tokens a block{}", gemm.tokens, flags(&[(gemm.wgmma, "wgmma")]))]
                .into_iter()
                .chain(parts)
                .collect()
        }
        Kernel::GroupPicks(own) => {
            vec![format!("route %{}: up to {} batches of {}", own.route.buffer.0, own.max_batches, own.tokens)]
        }
        Kernel::Sequence(kernel) => kernel.describe(),
        Kernel::Sample(own) => vec![format!("{} logits in {} groups", own.vocabulary, own.groups)],
        Kernel::ReplayRoute(route) => vec![format!("route %{}", route.buffer.0)],
        Kernel::AssignSlots(own) => {
            let flags = flags(&[
                (own.replays, "replays a trace"),
                (own.cpu.is_some(), "may leave misses to the CPU"),
                (own.cpu.as_ref().is_some_and(|cpu| cpu.landing.is_some()), "may divide them"),
            ]);
            vec![format!("route %{} into {:?}{flags}", own.route.buffer.0, own.route.bank)]
        }
        Kernel::FetchExperts(copy) => vec![copy.to_string()],
        Kernel::Hidden(own) => vec![format!("{:?}, ring {:?}", own.direction, own.ring)],
    }
}
