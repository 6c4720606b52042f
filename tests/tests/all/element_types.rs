//! The kernels' bit tricks, on every code of every narrow element type.

use std::ops::Range;
use std::sync::Arc;

use sinter_engine::{Device, Draw, EngineOptions, Span, load};
use sinter_ir::{Data, Elem, Format, Formula, MatrixId, ParamId, Plane, WeightError, Weights};
use sinter_weights::Model;

const ROWS: usize = 256;
const COLS: usize = 64;

/// Token t reads column t, so the logits are the weights themselves.
const COLUMNS: &str = r#"Model(version: 1, main: {
    "logits": Linear(x: "float(iota(64) == token)", at: "matrix", out: "[256]"),
})"#;

/// The weight at (row, col) has the code `row + col`, so that every code appears in every place of a record.
struct Counting(Format);

impl Counting {
    fn code(&self, row: usize, col: usize) -> u32 {
        (row + col) as u32 % (1 << self.0.planes[0].elem.bits())
    }
}

impl Weights for Counting {
    fn format(&self, _: MatrixId) -> &Format {
        &self.0
    }

    fn read_plane(
        &self,
        _: MatrixId,
        _: usize,
        _: usize,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), WeightError> {
        let bits = self.0.planes[0].elem.bits();
        out.fill(0);
        for (at, (row, col)) in rows.flat_map(|row| (0..COLS).map(move |col| (row, col))).enumerate() {
            out[at * bits / 8] |= (self.code(row, col) << (at * bits % 8)) as u8;
        }
        Ok(())
    }

    fn read_param(&self, _: ParamId) -> Result<Data, WeightError> {
        Err(WeightError("there are no parameters".into()))
    }
}

/// Codes that a format keeps for NaN or infinity count as ordinary numbers: the loader refuses them earlier.
fn value(elem: Elem, code: u32) -> f32 {
    let Elem::Float { exp, man } = elem else { return code as f32 };
    let (exponent, fraction) = ((code >> man) as i32 % (1 << exp), (code % (1 << man)) as f32 / (1 << man) as f32);
    let magnitude = (f32::from(exponent > 0) + fraction) * 2f32.powi(exponent.max(1) + 1 - (1 << (exp - 1)));
    if code >> (exp + man) == 1 { -magnitude } else { magnitude }
}

#[test]
fn every_code_decodes_exactly_in_every_place() {
    let floats = [(2, 1), (4, 3), (5, 2)].map(|(exp, man)| Elem::Float { exp, man });
    let has_gpu = sinter_device::Cuda::open().inspect_err(|why| crate::skip("gpu", why)).is_ok();
    for elem in floats.into_iter().chain([2, 4, 8].map(|bits| Elem::UInt { bits })) {
        let planes = vec![Plane { name: "code".into(), elem, tile_rows: 1, tile_cols: 1 }];
        let weights = Arc::new(Counting(Format { scheme: "counting".into(), planes, value: Formula::Input(0) }));
        let model = Model { weights: weights.clone(), ..Model::standalone_text(COLUMNS, 0, |_, _| 0).unwrap() };
        for device in [Device::Emulator].into_iter().chain(has_gpu.then_some(Device::Cuda)) {
            let executor = &mut *load(&model, &EngineOptions { device, ..EngineOptions::default() }).unwrap();
            let tokens: Vec<u32> = (0..COLS as u32).collect();
            executor.step(&[Span { sequence: 0, tokens: &tokens, start: 0, pages: &[0], draw: Draw::GREEDY }]).unwrap();
            for col in 0..COLS {
                let expected: Vec<f32> = (0..ROWS).map(|row| value(elem, weights.code(row, col))).collect();
                assert_eq!(executor.logits(col).unwrap(), expected, "{elem:?}, column {col}, on {device:?}");
            }
        }
    }
}
