//! Multiplies by missing experts on the CPU.
//!
//! The CPU does only the products. The GPU's epilogues take its sums in place of their own, so any graph works.

use sinter_codegen::{Arg, Bank, DECODE_ROWS, ExpertUse, Program};
use sinter_cpu::{Arithmetic, RecordMatrix, RecordMultiplier, RecordProduct};
use sinter_device::{Buffer, Command, Device, HostMemory};
use sinter_engine::EngineError;
use sinter_weights::Model;

use crate::expert_cache::Request;
use crate::host_experts::HostExpertStore;

#[derive(Clone, Copy, Debug)]
pub struct CpuPlan {
    pub threads: usize,
    pub arithmetic: Arithmetic,
    /// The share of misses that is fetched. The CPU takes the others.
    pub fetched_share: f64,
}

/// A bank's matrices, or an error if the CPU has no kernel for one of them.
pub fn matrices_of(model: &Model, bank: &Bank, arithmetic: Arithmetic) -> Result<Vec<RecordMatrix>, EngineError> {
    let matrices = bank.matrices.iter().map(|(id, layout, _)| {
        RecordMatrix::new(layout, arithmetic).ok_or_else(|| {
            let (name, scheme) = (&model.graph.matrix(*id).name, &model.weights.format(*id).scheme);
            EngineError(format!("{name}: the CPU cannot share experts of scheme {scheme}. Use --moe-strategy offload"))
        })
    });
    matrices.collect()
}

pub struct CpuExperts {
    multiplier: RecordMultiplier,
    /// By bank.
    matrices: Vec<Vec<RecordMatrix>>,
    /// `[linear][input_bytes]`. Linears with one input use the first one's place.
    inputs: HostMemory,
    input_bytes: usize,
    sums: HostMemory,
}

fn place_of_input(used: &ExpertUse, input: Arg) -> usize {
    used.linears.iter().position(|linear| linear.input == input).unwrap_or(0)
}

impl CpuExperts {
    pub fn new(device: &dyn Device, model: &Model, program: &Program, plan: CpuPlan) -> Result<Self, EngineError> {
        let most = |of: &dyn Fn(&Bank) -> usize| program.banks.iter().map(of).max().unwrap_or(0);
        let cols = |bank: &Bank| bank.matrices.iter().map(|(id, ..)| model.graph.matrix(*id).cols).max().unwrap_or(0);
        let input_bytes = most(&|bank| 2 * DECODE_ROWS * bank.chosen * cols(bank));
        Ok(CpuExperts {
            multiplier: RecordMultiplier::new(plan.threads),
            matrices: program
                .banks
                .iter()
                .map(|bank| matrices_of(model, bank, plan.arithmetic))
                .collect::<Result<_, _>>()?,
            inputs: device.alloc_host((most(&|bank| bank.matrices.len()) * input_bytes) as u64)?,
            input_bytes,
            sums: device.alloc_host(4 * most(&|bank| bank.sums_before(bank.matrices.len())) as u64)?,
        })
    }

    pub fn sums(&self) -> Buffer<f32> {
        self.sums.buffer().cast()
    }

    pub fn copies_of_inputs(&self, used: &ExpertUse, rows: usize, resolve: &dyn Fn(Arg) -> Buffer) -> Vec<Command> {
        let distinct = used.linears.iter().enumerate().filter(|(at, linear)| place_of_input(used, linear.input) == *at);
        let copies = distinct.map(|(place, linear)| Command::Copy {
            to: self.inputs.buffer().entry(place, self.input_bytes),
            from: resolve(linear.input)
                .slice(..2 * rows * linear.vectors * self.matrices[used.bank][linear.matrix].cols()),
        });
        copies.collect()
    }

    /// The launch's inputs must have arrived.
    pub fn multiply(&mut self, banks: &[Bank], host_experts: &HostExpertStore, used: &ExpertUse, requests: &[Request]) {
        let (bank, mut jobs) = (&banks[used.bank], Vec::new());
        let mut vectors: Vec<(usize, Vec<f32>)> = Vec::new();
        for linear in &used.linears {
            let matrix = &self.matrices[used.bank][linear.matrix];
            for (pick, request) in requests.iter().enumerate().filter(|(_, request)| request.on_cpu) {
                let vector = pick * linear.vectors / bank.chosen;
                let at = place_of_input(used, linear.input) * self.input_bytes + 2 * vector * matrix.cols();
                let x = vectors.iter().position(|known| known.0 == at).unwrap_or_else(|| {
                    let halves = self.inputs.bytes()[at..].as_chunks().0[..matrix.cols()].iter();
                    vectors.push((at, halves.map(|&[low, high]| f32::from_le_bytes([0, 0, low, high])).collect()));
                    vectors.len() - 1
                });
                let expert = host_experts.bytes(banks, used.bank, request.expert, request.miss.unwrap_or(0));
                let first_sum = bank.sums_before(linear.matrix) + pick * matrix.rows();
                jobs.push((matrix, &expert[bank.matrices[linear.matrix].2..], x, first_sum));
            }
        }
        let products = jobs.iter().map(|&(matrix, bytes, x, _)| RecordProduct { matrix, bytes, x: &vectors[x].1 });
        let mut sums = self.multiplier.multiply(&products.collect::<Vec<_>>()).into_iter();
        for (matrix, _, _, first_sum) in jobs {
            let out = &mut self.sums.bytes_mut().as_chunks_mut().0[first_sum..][..matrix.rows()];
            out.iter_mut().zip(&mut sums).for_each(|(out, sum)| *out = sum.to_le_bytes());
        }
    }
}
