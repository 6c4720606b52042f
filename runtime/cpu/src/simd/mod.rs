//! The instruction sets, and functions that are compiled once for each. `vector.rs` has what such a function may use.

mod half_table;
pub(crate) mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

pub(crate) use self::half_table::HalfTable;
pub(crate) use self::vector::{Dots, Line, MAX_LANES, MAX_UNCENTRED_CODE, Simd, bits, prefetch};

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) enum Level {
    Portable,
    Avx2,
    Avx2Vnni,
    Avx512,
}

impl Isa {
    /// Narrowest first.
    pub fn available() -> Vec<Isa> {
        #[allow(unused_mut)]
        let mut found = vec![Isa(Level::Portable)];
        #[cfg(target_arch = "x86_64")]
        {
            use std::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") {
                let has_avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512vnni");
                found.push(Isa(Level::Avx2));
                found.extend(has!("avxvnni").then_some(Isa(Level::Avx2Vnni)));
                found.extend(has_avx512.then_some(Isa(Level::Avx512)));
            }
        }
        found
    }

    pub fn widest() -> Isa {
        Isa::available().pop().unwrap_or(Isa(Level::Portable))
    }

    /// As `--cpu-isa` spells it.
    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Portable => "portable",
            Level::Avx2 => "avx2",
            Level::Avx2Vnni => "avx-vnni",
            Level::Avx512 => "avx512",
        }
    }

    /// `Simd::LANES` of this set.
    pub(crate) fn lanes(self) -> usize {
        if self.0 == Level::Avx512 { 16 } else { 8 }
    }

    /// Whether its vectors are `Dots`.
    pub(crate) fn has_dots(self) -> bool {
        self.0 != Level::Portable
    }

    /// What `Dots::add_dots` subtracts from each of codes that go up to `max_code`.
    pub(crate) fn centre(self, max_code: u8) -> f32 {
        if self.0 == Level::Avx2 && max_code > MAX_UNCENTRED_CODE { 128.0 } else { 0.0 }
    }
}

/// Defines a function that takes an `Isa` first and is compiled once for each, with `S` as its `Simd` type. With
/// `S: Dots`, it is only for the sets that have those.
macro_rules! vectorised {
    ($(#[$doc:meta])* fn $name:ident<$s:ident>($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block) => {
        $(#[$doc])*
        pub(crate) fn $name(isa: $crate::simd::Isa, $($arg: $type),*) $(-> $result)? {
            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters)]
            fn generic<$s: $crate::simd::Simd>($($arg: $type),*) $(-> $result)? $body
            #[inline(never)]
            fn portable($($arg: $type),*) $(-> $result)? { generic::<$crate::simd::portable::Portable>($($arg),*) }
            vectorised!(@ isa, Avx2 | Avx2Vnni, Avx2<false>, "avx2,fma,f16c", ($($arg: $type),*) $(-> $result)?);
            vectorised!(@ isa, Avx512, Avx512, "avx512f,avx512bw,avx512vnni", ($($arg: $type),*) $(-> $result)?);
            let _ = isa;
            portable($($arg),*)
        }
    };
    ($(#[$doc:meta])* fn $name:ident<$s:ident: Dots>($($arg:ident: $type:ty),* $(,)?) $body:block) => {
        $(#[$doc])*
        pub(crate) fn $name(isa: $crate::simd::Isa, $($arg: $type),*) {
            #[inline(always)]
            fn generic<$s: $crate::simd::Dots>($($arg: $type),*) $body
            vectorised!(@ isa, Avx2, Avx2<false>, "avx2,fma,f16c", ($($arg: $type),*));
            vectorised!(@ isa, Avx2Vnni, Avx2<true>, "avx2,fma,f16c,avxvnni", ($($arg: $type),*));
            vectorised!(@ isa, Avx512, Avx512, "avx512f,avx512bw,avx512vnni", ($($arg: $type),*));
            unreachable!("{} has no dot products of bytes", isa.name())
        }
    };
    (@ $isa:ident, $($level:ident)|+, $vector:ident$(<$flag:literal>)?, $features:literal,
        ($($arg:ident: $type:ty),*) $(-> $result:ty)?
    ) => {
        #[cfg(target_arch = "x86_64")]
        if matches!($isa.0, $($crate::simd::Level::$level)|+) {
            #[target_feature(enable = $features)]
            fn compiled($($arg: $type),*) $(-> $result)? { generic::<$crate::simd::x86::$vector$(<$flag>)?>($($arg),*) }
            // SAFETY: an `Isa` exists only for what the processor reported.
            return unsafe { compiled($($arg),*) };
        }
    };
}
pub(crate) use vectorised;
