//! Reads the fields of a record's sections a vector at a time, and turns elements into floats.

use sinter_quant::{Elem, Layout, Plane, Section};

use crate::simd::{Line, Simd, bits};

/// Where each lane of a vector finds some bits of a section. It reads only within a record and its span's shared part.
pub(super) struct Fetch {
    /// Integers: the number of each lane's word in its window.
    places: Line,
    /// Integers: the shift that moves each lane's bits to the top.
    shifts: Line,
    /// The offset of one vector's worth of words, which mostly serves every lane. Permutations of a few such windows are
    /// quicker than a gather.
    window: usize,
    /// Further windows, each with ones in the lanes that it serves.
    others: Vec<(usize, Line)>,
}

impl Fetch {
    /// `first_bit` gives each lane's place in the section. `None` if `width` bits from there span five bytes.
    pub fn new(
        layout: &Layout,
        section: &Section,
        lanes: usize,
        width: usize,
        first_bit: &dyn Fn(usize) -> usize,
    ) -> Option<Fetch> {
        let (start, end) = match section.is_shared {
            true => (layout.own_bytes + section.offset, layout.record_bytes),
            false => (section.offset, layout.own_bytes),
        };
        let bit = |lane: usize| 8 * start + first_bit(lane % lanes);
        let serves = |window: usize, lane: usize| {
            bit(lane).checked_sub(8 * window).is_some_and(|bit| bit / 32 < lanes && bit % 32 + width <= 32)
        };
        let (mut windows, mut left) = (Vec::new(), Vec::from_iter(0..lanes));
        while let Some(lowest) = left.iter().copied().min_by_key(|&lane| bit(lane)) {
            let last = (bit(lowest) / 8).min(end.checked_sub(4 * lanes)?);
            let candidates = (last.saturating_sub(3)..=last).filter(|&window| serves(window, lowest));
            let window = candidates.max_by_key(|&window| left.iter().filter(|&&lane| serves(window, lane)).count())?;
            left.retain(|&lane| !serves(window, lane));
            windows.push(window);
        }
        let window_of = |lane| windows.iter().copied().find(|&window| serves(window, lane)).unwrap_or(0);
        let mask = |window| Line::of_integers(|lane| if window_of(lane) == window { u32::MAX as usize } else { 0 });
        Some(Fetch {
            places: Line::of_integers(|lane| (bit(lane) - 8 * window_of(lane)) / 32),
            shifts: Line::of_integers(|lane| 32 - width - (bit(lane) - 8 * window_of(lane)) % 32),
            window: windows[0],
            others: windows[1..].iter().map(|&window| (window, mask(window))).collect(),
        })
    }

    /// For each record, the bits at the top of each lane, with others below them.
    ///
    /// # Safety
    /// The records are whole. For a shared section each is the last of a span, with the shared part after it.
    #[inline(always)]
    pub unsafe fn tops<S: Simd, const N: usize>(&self, records: [*const u8; N]) -> [S; N] {
        let places: S = self.places.load();
        let mut words = [places; N];
        // SAFETY: `new` kept the windows within what the caller provides.
        unsafe {
            for (words, record) in words.iter_mut().zip(records) {
                *words = places.pick(record.add(self.window).cast());
            }
            for (window, mask) in &self.others {
                for (words, record) in words.iter_mut().zip(records) {
                    *words = places.pick(record.add(*window).cast()).select(mask.load(), *words);
                }
            }
        }
        for words in &mut words {
            *words = words.shift_left(self.shifts.load());
        }
        words
    }
}

/// How elements become floats. This is the one place in the crate that tells element types apart, and a type of up to
/// 8 bits that it does not know is looked up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Conversion {
    Unsigned,
    Signed,
    /// The top bits of an f32.
    Truncated,
    /// A float whose exponent, of this many bits, fits that of an f16.
    Narrow(u8),
    PowerOfTwo,
    /// Through a table of the plane's values.
    LookedUp,
}

impl Conversion {
    pub fn of(plane: &Plane) -> Option<Conversion> {
        Some(match plane.elem {
            _ if plane.table.is_some() => Conversion::LookedUp,
            Elem::UInt { .. } => Conversion::Unsigned,
            Elem::Int8 => Conversion::Signed,
            Elem::PowerOfTwo => Conversion::PowerOfTwo,
            Elem::Float { exp: 8, .. } => Conversion::Truncated,
            Elem::Float { exp: exp @ 1..=5, man: ..=10 } => Conversion::Narrow(exp),
            elem => (elem.bits() <= 8).then_some(Conversion::LookedUp)?,
        })
    }

    /// What `values` are too small by: for a narrow float, the difference of its exponent's bias from an f16's.
    pub fn factor(self) -> f32 {
        if let Conversion::Narrow(exp) = self { (1 << (16 - (1 << (exp - 1)))) as f32 } else { 1.0 }
    }

    /// The values of the elements of `width` bits at the top of each lane.
    ///
    /// # Safety
    /// If they are looked up, `table` has a value for every element.
    #[inline(always)]
    pub unsafe fn values<S: Simd>(self, top: S, width: u32, table: &[f32]) -> S {
        match self {
            Conversion::Unsigned => top.shift_right(bits(32 - width)).integer_value(),
            Conversion::Signed => top.shift_right_signed(bits(32 - width)).integer_value(),
            Conversion::Truncated => top.and(bits(u32::MAX << (32 - width))),
            Conversion::Narrow(exp) => {
                let sign_to_magnitude = u32::from(5 - exp);
                let magnitude = ((1 << (width - 1)) - 1) << (16 - width - sign_to_magnitude);
                top.shift_right_signed(bits(16 + sign_to_magnitude)).and(bits(0x8000 | magnitude)).f16_value()
            }
            // The least power is a subnormal, and negative floats order as their magnitudes do, reversed.
            Conversion::PowerOfTwo => {
                let negated = top.shift_right(bits(1)).select(bits(0xFF << 23), bits(1 << 31));
                negated.min(bits(1 << 31 | 1 << 22)).xor(bits(1 << 31))
            }
            // SAFETY: the caller provides the values.
            Conversion::LookedUp => unsafe {
                top.shift_right(bits(32 - width)).shift_left(bits(2)).gather(table.as_ptr().cast())
            },
        }
    }
}

/// 16 values as `(byte - bias) * unit`.
pub(crate) struct ByteValues {
    pub bytes: [u8; 16],
    pub bias: f32,
    pub unit: f32,
}

impl ByteValues {
    /// `None` unless the values are a byte's worth of integers times a power of two.
    pub fn new(values: [f32; 16]) -> Option<ByteValues> {
        let mut units = (0..8).map(|power| 0.5f32.powi(power));
        let unit = units.find(|unit| values.iter().all(|value| (value / unit).fract() == 0.0))?;
        let bias = -values.into_iter().fold(0.0, f32::min) / unit;
        let bytes = values.map(|value| value / unit + bias);
        bytes.iter().all(|&byte| byte < 256.0).then(|| ByteValues { bytes: bytes.map(|byte| byte as u8), bias, unit })
    }
}
