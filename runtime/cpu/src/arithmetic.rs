//! The choices that decide which kernels run.

use std::fmt;

use sinter_engine::{EngineError, EngineOptions};

use crate::simd::Isa;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    pub isa: Isa,
    /// Whether the inputs of quantised matrices are rounded to 8 bits, where the instruction set gains by it.
    pub int8: bool,
}

impl Arithmetic {
    pub fn float32(isa: Isa) -> Arithmetic {
        Arithmetic { isa, int8: false }
    }

    pub fn of(options: &EngineOptions) -> Result<Arithmetic, EngineError> {
        let (available, name) = (Isa::available(), options.cpu_isa.as_deref().unwrap_or(Isa::widest().name()));
        let Some(&isa) = available.iter().find(|isa| isa.name() == name) else {
            let names = Vec::from_iter(available.iter().map(|isa| isa.name())).join(", ");
            return Err(EngineError(format!(
                "--cpu-isa {name} is not among this processor's instruction sets: {names}"
            )));
        };
        Ok(Arithmetic { isa, int8: options.cpu_int8 && isa.has_dots() })
    }
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} and {} activations", self.isa.name(), if self.int8 { "int8" } else { "f32" })
    }
}
