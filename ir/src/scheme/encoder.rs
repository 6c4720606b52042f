//! Encoders: how a scheme's planes are computed from float weights.

use super::formula;
use crate::Formula;
use crate::expr::Expr;
use crate::source::{Entries, Fault, Text};

/// What a formula of an encoder may read for one element of its plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EncoderInput {
    /// The least weight in the element's tile. In the plane of codes, this is the weight itself.
    Low,
    High,
    /// The largest magnitude in the tile.
    Peak,
    /// The largest value that a code can have.
    Top,
    /// A plane that is already encoded, after its rounding.
    Plane(usize),
}

const WORDS: [(&str, EncoderInput); 4] = [
    ("low", EncoderInput::Low),
    ("high", EncoderInput::High),
    ("peak", EncoderInput::Peak),
    ("top", EncoderInput::Top),
];

#[derive(Clone, Debug)]
pub struct EncoderStep {
    pub plane: usize,
    /// `Formula::Input(i)` is `inputs[i]`.
    pub value: Formula,
    pub inputs: Vec<EncoderInput>,
}

/// A step for each plane, with the codes last, or none at all.
pub(super) fn parse<'a>(steps: &Entries<'a, Text<'a>>, planes: &[&'a str]) -> Result<Vec<EncoderStep>, Fault<'a>> {
    let (mut known, mut parsed) = (WORDS.to_vec(), Vec::new());
    for (number, &(name, Text(text))) in steps.0.iter().enumerate() {
        let plane = planes.iter().position(|plane| *plane == name);
        let is_last = number + 1 == steps.0.len();
        let plane = plane.filter(|&plane| steps.0.len() == planes.len() && (plane == 0) == is_last);
        let plane = plane.ok_or_else(|| Fault::new(name, "`encode` lists every plane once, and the codes last"))?;
        known.extend(is_last.then_some(("w", EncoderInput::Low)));
        let (names, inputs): (Vec<&str>, _) = known.iter().copied().unzip();
        parsed.push(EncoderStep { plane, value: formula(&Expr::parse(text)?, &names)?, inputs });
        known.insert(0, (name, EncoderInput::Plane(plane)));
    }
    Ok(parsed)
}
