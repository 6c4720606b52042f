//! What the bytes of a quantised matrix mean, and the order in which kernels want them.
//!
//! A `Format` is a few `Plane`s of `Elem`ents and a `Formula` over them. Its `NormalForm` sorts that formula into what
//! a matmul applies to each code, and a `Layout` packs the planes for the GPU's and the CPU's kernels. Read `format.rs`
//! first. `Elem::value` is the only element decoder on the host, apart from the interpreter's, which judges it.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod bits;
mod blocks;
mod elem;
mod format;
mod formula;
mod layout;
mod normal_form;
mod packing;
mod rounding;

pub use bits::{read_bits, write_bits};
pub use blocks::{BitField, Block, Cut};
pub use elem::{Elem, Encoding, Sign, ValidValues};
pub use format::{Format, Plane, Table};
pub use formula::{Binary, Formula, Unary};
pub use layout::*;
pub use normal_form::{Affine, Inner, NormalForm, linear_terms};
pub use packing::{Axis, PackedPlane, Packing};
pub use rounding::narrow;
