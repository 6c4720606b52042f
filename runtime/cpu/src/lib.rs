//! Runs a `Graph` on CPU cores: tokens go in, logits come out.
//!
//! Read `machine` first: it walks the nodes in the order that `schedule` fixes. Weights stay packed (`matrix`), and
//! `matmul` and `records` decode them in registers. Values are f32, though `records` may round its inputs to 8
//! bits. No arithmetic is shared with the reference interpreter.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod arithmetic;
mod bandwidth;
mod crew;
mod dispatch;
mod elementwise;
mod executor;
mod expert_products;
mod footprint;
mod formula;
mod huge_pages;
mod linear;
mod loading;
mod machine;
mod matmul;
mod matrix;
mod ops;
mod options;
mod past;
mod pool;
mod rearrange;
mod records;
mod schedule;
mod simd;
mod state;
mod tensor;
mod vector;

pub use arithmetic::Arithmetic;
pub use bandwidth::{KernelRate, measure_kernels};
pub use crew::{AWAKE_TIME, Crew};
pub use executor::{CpuExecutor, plan_for_cpu};
pub use expert_products::{ExpertProduct, ExpertWork, warm_experts};
pub use footprint::Footprint;
pub use machine::{Error, Machine, Observer};
pub use options::Options;
pub use records::{Prepared, RecordMatrix};
pub use simd::Isa;
pub use state::Run;
