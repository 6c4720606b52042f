//! What `sinter tune` chooses by timing a card: departures from the formulas that tile a GEMV, and the persistent kernel.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The name of the pass that applies a `Tuning`.
pub const TUNED_TILES: &str = "tuned_tiles";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Variant {
    #[default]
    Formula,
    /// Fewer and longer blocks, which may then fit the card in one round.
    FewerSlices,
    /// More and shorter blocks, so that a last, partial round ends sooner.
    MoreSlices,
    /// Half as many records in registers.
    ShallowRing,
}

impl Variant {
    pub const ALL: [Variant; 4] = [Variant::Formula, Variant::FewerSlices, Variant::MoreSlices, Variant::ShallowRing];

    pub fn name(self) -> &'static str {
        match self {
            Variant::Formula => "formula",
            Variant::FewerSlices => "fewer slices",
            Variant::MoreSlices => "more slices",
            Variant::ShallowRing => "shallow ring",
        }
    }
}

/// A variant for each `Launch::shape`. Shapes do not name a model or a layer, so one tuning serves all that have them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub by_shape: BTreeMap<String, Variant>,
    /// For the shapes of a one-row step: whether that step was faster in a persistent kernel.
    pub persistent: BTreeMap<String, bool>,
    #[serde(skip)]
    pub otherwise: Variant,
}

impl Tuning {
    pub fn everywhere(variant: Variant) -> Tuning {
        Tuning { otherwise: variant, ..Tuning::default() }
    }

    pub fn has_persistent(&self) -> bool {
        self.persistent.values().any(|&is_faster| is_faster)
    }

    pub(crate) fn variant(&self, shape: &str) -> Variant {
        self.by_shape.get(shape).copied().unwrap_or(self.otherwise)
    }
}
