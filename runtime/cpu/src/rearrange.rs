//! Ops that move or choose elements without changing them.

use std::cmp::Ordering;

/// Where up to three operands' elements lie, in the order of the result: runs of `run` elements, `steps` apart.
#[derive(Debug, Default)]
pub(crate) struct Walk {
    pub run: usize,
    pub steps: [usize; 3],
    pub starts: Vec<[usize; 3]>,
}

fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect()
}

impl Walk {
    /// `axes` has the size of each axis of the result, with each operand's stride along it.
    fn new(axes: impl Iterator<Item = (usize, [usize; 3])>, first: usize) -> Walk {
        let mut merged: Vec<(usize, [usize; 3])> = Vec::new();
        for (size, steps) in axes.filter(|axis| axis.0 != 1) {
            match merged.last_mut() {
                Some(outer) if outer.1 == steps.map(|step| step * size) => *outer = (outer.0 * size, steps),
                _ => merged.push((size, steps)),
            }
        }
        let (run, steps) = merged.pop().unwrap_or((1, [1; 3]));
        let mut starts = vec![[first, 0, 0]];
        for (size, steps) in merged {
            let along = |start: [usize; 3]| (0..size).map(move |at| [0, 1, 2].map(|i| start[i] + at * steps[i]));
            starts = starts.into_iter().flat_map(along).collect();
        }
        Walk { run, steps, starts }
    }

    /// Every step is 0 or 1, and at least one is 1.
    pub fn broadcast(result: &[usize], operands: &[&[usize]]) -> Walk {
        let stride = |operand: usize, axis: usize| {
            let shape = operands.get(operand)?;
            let own = (axis + shape.len()).checked_sub(result.len())?;
            (shape[own] != 1).then(|| strides(shape)[own])
        };
        Walk::new((0..result.len()).map(|axis| (result[axis], [0, 1, 2].map(|i| stride(i, axis).unwrap_or(0)))), 0)
    }

    pub fn slice(result: &[usize], x: &[usize], axis: usize, start: usize) -> Walk {
        let strides = strides(x);
        Walk::new(result.iter().zip(&strides).map(|(&size, &stride)| (size, [stride, 0, 0])), start * strides[axis])
    }

    pub fn transpose(result: &[usize], x: &[usize], axes: (usize, usize)) -> Walk {
        let mut strides = strides(x);
        strides.swap(axes.0, axes.1);
        Walk::new(result.iter().zip(strides).map(|(&size, stride)| (size, [stride, 0, 0])), 0)
    }

    /// Makes this the walk over two operands of `len` elements each.
    pub fn set_flat(&mut self, len: usize) {
        (self.run, self.steps) = (len, [1; 3]);
        self.starts.resize(1, [0; 3]);
    }

    pub fn copy<T: Copy>(&self, x: &[T], out: &mut [T]) {
        for (out, starts) in out.chunks_exact_mut(self.run).zip(&self.starts) {
            let x = &x[starts[0]..];
            match self.steps[0] {
                1 => out.copy_from_slice(&x[..self.run]),
                step => out.iter_mut().enumerate().for_each(|(at, out)| *out = x[at * step]),
            }
        }
    }

    pub fn select<T: Copy>(&self, condition: &[i64], then: &[T], otherwise: &[T], out: &mut [T]) {
        for (out, starts) in out.chunks_exact_mut(self.run).zip(&self.starts) {
            for (at, out) in out.iter_mut().enumerate() {
                let index = |operand: usize| starts[operand] + at * self.steps[operand];
                *out = if condition[index(0)] != 0 { then[index(1)] } else { otherwise[index(2)] };
            }
        }
    }
}

pub(crate) fn clamp_index(index: i64, len: usize) -> usize {
    index.clamp(0, len as i64 - 1) as usize
}

/// The indices of the `count` largest, largest first, ties to the lower index. A NaN ranks last.
pub(crate) fn largest<T: Copy + PartialOrd>(values: &[T], count: usize) -> Vec<usize> {
    let is_number = |index: usize| values[index].partial_cmp(&values[index]).is_some();
    let order = |&a: &usize, &b: &usize| -> Ordering {
        values[b].partial_cmp(&values[a]).unwrap_or_else(|| is_number(b).cmp(&is_number(a))).then(a.cmp(&b))
    };
    let mut indices: Vec<usize> = (0..values.len()).collect();
    if count < indices.len() {
        indices.select_nth_unstable_by(count, order);
        indices.truncate(count);
    }
    indices.sort_unstable_by(order);
    indices
}
