//! The machine against the reference interpreter, on every instruction set that this processor has.

mod fixture;
mod ops;
mod records;
mod schemes;
