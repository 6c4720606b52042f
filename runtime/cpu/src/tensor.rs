//! The values of a step, and the buffers that hold them.

use std::collections::HashMap;

use sinter_ir::{DType, Data};

pub(crate) trait Element: Copy + Default + Send + Sync + 'static {
    /// The verifier has checked dtypes, so a mismatch is a bug and panics.
    fn of(data: &Data) -> &[Self];
    fn of_mut(data: &mut Data) -> &mut [Self];
    fn from_f64(value: f64) -> Self;
}

macro_rules! element {
    ($type:ty, $variant:ident) => {
        impl Element for $type {
            fn of(data: &Data) -> &[Self] {
                let Data::$variant(values) = data else { panic!("expected {}", stringify!($type)) };
                values
            }
            fn of_mut(data: &mut Data) -> &mut [Self] {
                let Data::$variant(values) = data else { panic!("expected {}", stringify!($type)) };
                values
            }
            fn from_f64(value: f64) -> Self {
                value as $type
            }
        }
    };
}
element!(f32, F32);
element!(i64, I64);

/// A value for every row. A constant has one row, and a stride of 0.
#[derive(Clone, Copy)]
pub(crate) struct View<'a, T> {
    pub data: &'a [T],
    pub width: usize,
    pub stride: usize,
}

impl<'a, T> View<'a, T> {
    pub fn row(&self, row: usize) -> &'a [T] {
        &self.data[row * self.stride..][..self.width]
    }
}

pub(crate) fn zeros(dtype: DType, len: usize) -> Data {
    match dtype {
        DType::F32 => Data::F32(vec![0.0; len]),
        DType::I64 => Data::I64(vec![0; len]),
    }
}

pub(crate) fn kind(data: &Data) -> (DType, usize) {
    match data {
        Data::F32(values) => (DType::F32, values.len()),
        Data::I64(values) => (DType::I64, values.len()),
    }
}

pub(crate) fn pick_rows(data: &Data, width: usize, rows: &[usize]) -> Data {
    fn pick<T: Copy>(values: &[T], width: usize, rows: &[usize]) -> Vec<T> {
        rows.iter().flat_map(|row| &values[row * width..][..width]).copied().collect()
    }
    match data {
        Data::F32(values) => Data::F32(pick(values, width, rows)),
        Data::I64(values) => Data::I64(pick(values, width, rows)),
    }
}

/// Buffers of dead values. Reusing the latest keeps it in cache, and spares clearing it and faulting it in.
#[derive(Default)]
pub(crate) struct Spares(HashMap<(DType, usize), Vec<Data>>);

impl Spares {
    /// Its contents are arbitrary.
    pub fn take(&mut self, dtype: DType, len: usize) -> Data {
        self.0.get_mut(&(dtype, len)).and_then(Vec::pop).unwrap_or_else(|| zeros(dtype, len))
    }

    pub fn give(&mut self, data: Data) {
        self.0.entry(kind(&data)).or_default().push(data);
    }
}
