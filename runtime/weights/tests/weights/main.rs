//! Binding, decoding and dummy weights, on small checkpoints written here and on the reference material.

mod binding;
mod codecs;
mod containers;
mod definitions;
mod fixture;
mod mutations;
mod quantize;
mod random;
mod reference;
mod schemes;
