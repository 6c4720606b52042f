//! Binding, decoding and dummy weights, on small checkpoints written here and on the reference material.

mod authoring;
mod binding;
mod codecs;
mod containers;
mod declarations;
mod definitions;
mod exports;
mod fixture;
mod gguf;
mod mutations;
mod prepared;
mod quantize;
mod random;
mod reference;
mod scale_range;
mod schemes;
mod views;
