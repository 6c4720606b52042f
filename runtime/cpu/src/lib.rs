//! Runs a `Graph` on CPU cores: tokens go in, logits come out.
//!
//! Read `machine` first: it walks the nodes in the order that `schedule` fixes. Weights stay packed (`matrix`), and
//! `matmul` and `records` decode them in registers. Activations are f32. No arithmetic is shared with the reference interpreter.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod bandwidth;
mod dispatch;
mod elementwise;
mod executor;
mod footprint;
mod formula;
mod linear;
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

pub use executor::{CpuExecutor, plan_for_cpu};
pub use footprint::Footprint;
pub use machine::{Error, Machine, Observer};
pub use options::Options;
pub use records::{RecordMatrix, RecordMultiplier, RecordProduct};
pub use simd::Isa;
pub use state::Run;
