//! Keeps the disk busy before a load can begin, by reading dense matrices into the page cache.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use sinter_ir::{Graph, MatrixId, Op, Weights};

/// Enough requests in flight for an NVMe drive.
const THREADS: usize = 4;
/// `work` is waited for no longer than one such read.
const PIECE_BYTES: usize = 2 << 20;

/// Reads until `work` returns. Experts and tables are left out, since a plan may keep them on the disk.
pub fn read_ahead_during<T>(graph: &Graph, weights: &dyn Weights, work: impl FnOnce() -> T) -> T {
    let dense = Vec::from_iter(graph.nodes.iter().filter_map(|node| match node.op {
        Op::Linear { matrix, route: None, .. } => Some(matrix),
        _ => None,
    }));
    let (next, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let read = || {
        let mut bytes = Vec::new();
        while let Some(&id) = dense.get(next.fetch_add(1, Relaxed)) {
            // The load meets any error again, and reports it.
            _ = read_codes(graph, weights, id, &mut bytes, &is_done);
        }
    };
    std::thread::scope(|scope| {
        (0..THREADS).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, read));
        let outcome = work();
        is_done.store(true, Relaxed);
        outcome
    })
}

fn read_codes(
    graph: &Graph,
    weights: &dyn Weights,
    id: MatrixId,
    bytes: &mut Vec<u8>,
    stop: &AtomicBool,
) -> Option<()> {
    let (matrix, codes) = (graph.matrix(id), &weights.format(id).planes[0]);
    let (all_rows, row_bytes) = (codes.rows(matrix.rows), codes.row_bytes(matrix.cols));
    let piece_rows = PIECE_BYTES.div_ceil(row_bytes);
    for first in (0..all_rows).step_by(piece_rows).take_while(|_| !stop.load(Relaxed)) {
        let rows = first..all_rows.min(first + piece_rows);
        bytes.resize(rows.len() * row_bytes, 0);
        weights.read_plane(id, 0, 0, rows, bytes).ok()?;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use std::ops::Range;
    use std::sync::mpsc::{Sender, channel};
    use std::time::Duration;

    use sinter_ir::{Data, ElaborateOptions, Format, Library, ParamId, WeightError};
    use sinter_weights::Model;

    use super::*;

    struct Failing(Model, Sender<String>);

    impl Weights for Failing {
        fn format(&self, matrix: MatrixId) -> &Format {
            self.0.weights.format(matrix)
        }

        fn read_plane(
            &self,
            id: MatrixId,
            _: usize,
            _: usize,
            _: Range<usize>,
            _: &mut [u8],
        ) -> Result<(), WeightError> {
            self.1.send(self.0.graph.matrix(id).name.clone()).unwrap();
            Err(WeightError("the disk fails".into()))
        }

        fn read_param(&self, param: ParamId) -> Result<Data, WeightError> {
            self.0.weights.read_param(param)
        }
    }

    #[test]
    fn only_dense_matrices_are_read_and_their_errors_are_left_to_the_load() {
        let mut library = Library::new();
        let text = r#"Model(version: 1, main: {
            "x": Gather(index: "token", at: "table", table: "[64, 64]"),
            "ids": TopK(x: "slice(x, 0, 4)", k: "1"),
            "y": Experts(x: "x", at: "{e}.w", out: "[64]", experts: "4", route: "ids"),
            "logits": Linear(x: "flat(y)", at: "head", out: "[64]"),
        })"#;
        library.add("m.ron", text);
        let wanted = ElaborateOptions { graph: Some("m.ron".into()), ..Default::default() };
        let model = Model::with_random_weights(library.elaborate(&Default::default(), &wanted).unwrap(), 0, |_, _| 0);
        let (sender, reads) = channel();
        let weights = Failing(model.unwrap(), sender);
        let first = read_ahead_during(&weights.0.graph, &weights, || reads.recv_timeout(Duration::from_secs(60)));
        assert_eq!((first.unwrap(), reads.try_iter().count()), ("head".into(), 0));
    }
}
