//! Captures a decode launch list as one CUDA graph, or as two if the host has to read the rows of tables in between.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use sinter_codegen::{DECODE_ROWS, ExpertUse};
use sinter_device::{Command, GraphId};
use sinter_engine::EngineError;

use crate::loaded::{Call, Loaded};
use crate::step::Mode;

#[derive(Clone, Copy)]
enum Pause {
    /// Reads the rows of streamed tables.
    Tables,
}

enum Piece {
    Command(Command),
    Pause(Pause),
}

struct GraphSegment {
    graph: Option<GraphId>,
    then: Option<Pause>,
}

/// Does `Pause::Tables`.
pub type ReadTables<'a> = &'a mut dyn FnMut(&mut Loaded) -> Result<(), EngineError>;

/// The captured segments of each mode and count of rows that decoding meets.
pub struct DecodeGraphs(HashMap<(Mode, usize), Vec<GraphSegment>>);

impl DecodeGraphs {
    pub fn capture(loaded: &Loaded) -> Result<DecodeGraphs, EngineError> {
        let batches = (2..=loaded.limits.sequences.min(DECODE_ROWS)).map(|rows| (Mode::Batch, rows));
        let rounds = (2..=DECODE_ROWS).filter(|_| loaded.program.verifying.is_some()).map(|rows| (Mode::Verify, rows));
        let all = [(Mode::Single, 1), (Mode::Head, 1)].into_iter().chain(batches).chain(rounds);
        let captured = all.map(|(mode, rows)| Ok(((mode, rows), capture(loaded, &loaded.call(mode, rows))?)));
        Ok(DecodeGraphs(captured.collect::<Result<_, EngineError>>()?))
    }

    /// Enqueues a call of any mode but the prefills. After a failure the device is idle.
    pub fn enqueue(&mut self, loaded: &mut Loaded, call: &Call, read_tables: ReadTables) -> Result<(), EngineError> {
        // Capturing every count of rows of the wide bucket would slow the start, so each waits until it is met.
        if let (Mode::Wide, Entry::Vacant(entry)) = (call.mode, self.0.entry((call.mode, call.rows))) {
            entry.insert(capture(loaded, call)?);
        }
        let enqueued = match self.0.get(&(call.mode, call.rows)) {
            None => pieces(loaded, call).into_iter().try_for_each(|piece| run_piece(loaded, piece, read_tables)),
            Some(segments) => segments.iter().try_for_each(|GraphSegment { graph, then }| {
                graph.map_or(Ok(()), |graph| loaded.device.replay(graph))?;
                then.map_or(Ok(()), |pause| run_piece(loaded, Piece::Pause(pause), read_tables))
            }),
        };
        enqueued.inspect_err(|_| abandon_step(loaded))
    }
}

fn capture(loaded: &Loaded, call: &Call) -> Result<Vec<GraphSegment>, EngineError> {
    let (mut segments, mut commands) = (Vec::new(), Vec::new());
    let mut end_segment = |commands: &mut Vec<Command>, then| {
        let graph = (!commands.is_empty()).then(|| loaded.device.capture(&std::mem::take(commands))).transpose()?;
        segments.push(GraphSegment { graph, then });
        Ok::<_, EngineError>(())
    };
    for piece in pieces(loaded, call) {
        match piece {
            Piece::Command(command) => commands.push(command),
            Piece::Pause(pause) => end_segment(&mut commands, Some(pause))?,
        }
    }
    end_segment(&mut commands, None)?;
    Ok(segments)
}

/// The commands of a call, unless the host has a part in it.
pub fn unbroken(loaded: &Loaded, call: &Call) -> Option<Vec<Command>> {
    let command = |piece| if let Piece::Command(command) = piece { Some(command) } else { None };
    pieces(loaded, call).into_iter().map(command).collect()
}

/// Records routes before launch `at`. Returns whether there was anything to do.
pub fn attend_to_routes(loaded: &Loaded, call: &Call, at: usize) -> Result<bool, EngineError> {
    let copies = copies_of_routes(loaded, call, at);
    copies.iter().try_for_each(|copy| loaded.device.run(copy))?;
    Ok(!copies.is_empty())
}

fn abandon_step(loaded: &mut Loaded) {
    _ = loaded.device.synchronize();
    loaded.memory.cache.iter_mut().for_each(|cache| cache.is_spoiled = true);
}

fn pieces(loaded: &Loaded, call: &Call) -> Vec<Piece> {
    let (layout, tables_at) = (&call.layout, loaded.first_reader_of_tables(call.mode));
    let upload = |part| Piece::Command(loaded.upload(call.mode, part));
    let mut pieces = vec![upload(0..layout.step_bytes)];
    let launches = &loaded.launch_list(call.mode).launches;
    for at in 0..launches.len() {
        pieces.extend(copies_of_routes(loaded, call, at).into_iter().map(Piece::Command));
        if tables_at == Some(at) {
            pieces.extend([Piece::Pause(Pause::Tables), upload(layout.step_bytes..layout.bytes)]);
        }
        pieces.extend(loaded.commands_of(call, launches, at, at > 0, &|_| None).into_iter().map(Piece::Command));
    }
    pieces
}

fn copies_of_routes(loaded: &Loaded, call: &Call, at: usize) -> Vec<Command> {
    let Some(recorder) = &loaded.memory.recorder else { return Vec::new() };
    let copy = |used: &ExpertUse| recorder.copy(used.bank, loaded.buffer(call, used.route), call.rows);
    loaded.launch_list(call.mode).launches[at].experts.iter().filter(|used| used.is_first).map(copy).collect()
}

fn run_piece(loaded: &mut Loaded, piece: Piece, read_tables: ReadTables) -> Result<(), EngineError> {
    match piece {
        Piece::Command(command) => Ok(loaded.device.run(&command)?),
        Piece::Pause(Pause::Tables) => read_tables(loaded),
    }
}
