//! Times each variant of the decoding GEMVs in whole steps, and picks the fastest for each shape. Then it times the
//! persistent kernel against the winners.

use std::collections::BTreeMap;
use std::fmt;

use sinter_codegen::{Tuning, Variant};
use sinter_engine::{Backend, EngineError};

use crate::bench::{StepProfile, profile_decoding};

/// Launches are timed to a few percent, so a variant has to gain more than that.
const MIN_LAUNCH_GAIN: f64 = 0.03;
/// The winners together must also gain this much of a step, as a launch can push its cost onto the next.
const MIN_STEP_GAIN: f64 = 0.005;
/// The persistent kernel is judged by the host's clock, which is noisier, and it slows the first start.
const MIN_PERSISTENT_GAIN: f64 = 0.03;

pub enum Trial {
    Launches(Tuning),
    Persistent,
}

/// Its `Display` is the report of `sinter tune`.
#[derive(Debug)]
pub struct Tuned {
    /// For each shape, what its launches took together with each of `Variant::ALL`.
    seconds: BTreeMap<String, [f64; Variant::ALL.len()]>,
    /// The title of each step, and its time on the device with the formulas and with the winners.
    steps: Vec<(String, [f64; 2])>,
    /// A step of one stream, as launches and in the persistent kernel, which older drivers refuse.
    one_stream: (f64, Result<f64, EngineError>),
    /// It has every shape that was timed.
    pub tuning: Tuning,
}

/// `load` gives the executor for a trial. Only one is alive at a time.
pub fn tune(mut load: impl FnMut(Trial) -> Result<Box<dyn Backend>, EngineError>) -> Result<Tuned, EngineError> {
    choose(|trial| profile_decoding(load(trial)?.as_mut()))
}

fn choose(mut time: impl FnMut(Trial) -> Result<Vec<StepProfile>, EngineError>) -> Result<Tuned, EngineError> {
    let mut seconds = BTreeMap::<_, [f64; _]>::new();
    for (number, variant) in Variant::ALL.into_iter().enumerate() {
        for launch in time(Trial::Launches(Tuning::everywhere(variant)))?.into_iter().flat_map(|step| step.launches) {
            launch.shape.into_iter().for_each(|shape| seconds.entry(shape).or_default()[number] += launch.seconds);
        }
    }
    let mut tuning = Tuning::default();
    tuning.by_shape.extend(seconds.iter().map(|(shape, times)| (shape.clone(), winner(times))));
    let persistent = time(Trial::Persistent).map(|steps| steps[0].seconds);
    // The formulas are timed again, since the card was cold for their first turn.
    let (before, after) = (time(Trial::Launches(Tuning::default()))?, time(Trial::Launches(tuning.clone()))?);
    let total = |step: &StepProfile| step.launches.iter().map(|launch| launch.seconds).sum::<f64>();
    let mut steps = Vec::new();
    for (before, after) in before.iter().zip(&after) {
        if total(after) > (1.0 - MIN_STEP_GAIN) * total(before) {
            let shapes = after.launches.iter().filter_map(|launch| launch.shape.clone());
            tuning.by_shape.extend(shapes.map(|shape| (shape, Variant::Formula)));
        }
        steps.push((before.title.clone(), [total(before), total(after)]));
    }
    let launched = before[0].seconds.min(after[0].seconds);
    let is_faster = persistent.as_ref().is_ok_and(|&own| own < (1.0 - MIN_PERSISTENT_GAIN) * launched);
    tuning.persistent.extend(before[0].launches.iter().filter_map(|launch| Some((launch.shape.clone()?, is_faster))));
    Ok(Tuned { seconds, steps, one_stream: (launched, persistent), tuning })
}

fn winner(times: &[f64; Variant::ALL.len()]) -> Variant {
    let gaining = Variant::ALL.into_iter().zip(times).filter(|(_, time)| **time < (1.0 - MIN_LAUNCH_GAIN) * times[0]);
    gaining.min_by(|a, b| a.1.total_cmp(b.1)).map_or(Variant::Formula, |(variant, _)| variant)
}

impl fmt::Display for Tuned {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "µs for all launches of a shape")?;
        Variant::ALL.iter().try_for_each(|variant| write!(out, "{:>14}", variant.name()))?;
        writeln!(out, "  {:<14}shape", "kept")?;
        for (shape, times) in &self.seconds {
            times.iter().try_for_each(|time| write!(out, "{:14.1}", 1e6 * time))?;
            writeln!(out, "  {:<14}{shape}", self.tuning.by_shape[shape].name())?;
        }
        self.steps.iter().try_for_each(|(title, [before, after])| {
            write!(out, "\n{title}: {:.3} ms with the formulas, {:.3} with the fastest", 1e3 * before, 1e3 * after)
        })?;
        let kept = if self.tuning.has_persistent() { "kept" } else { "not kept" };
        match &self.one_stream {
            (launched, Ok(own)) => write!(
                out,
                "\nthe persistent kernel is {kept}: a step takes {:.3} ms with it, and {:.3} without, as the host sees it",
                1e3 * own,
                1e3 * launched
            ),
            (_, Err(why)) => write!(out, "\nthe persistent kernel is {kept}: {why}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use sinter_engine::LaunchTime;

    use super::*;

    /// A step for each list of shapes, whose launches take what `cost` says. The rest of a step takes `rest`.
    fn chosen(steps: &[&[&str]], cost: fn(&str, Variant) -> f64, rest: fn(usize, &Tuning) -> f64) -> Vec<Variant> {
        let launch = |shape: Option<&str>, seconds| LaunchTime {
            kernel: String::new(),
            launch: String::new(),
            shape: shape.map(Into::into),
            seconds,
            bytes: 0,
        };
        let time = |trial| {
            let Trial::Launches(tuning) = trial else { return Err(EngineError("refused".into())) };
            let step = |(number, shapes): (usize, &&[&str])| {
                let variant = |shape| tuning.by_shape.get(shape).copied().unwrap_or(tuning.otherwise);
                let launches = shapes.iter().map(|&shape| launch(Some(shape), cost(shape, variant(shape))));
                let launches = launches.chain([launch(None, rest(number, &tuning))]).collect();
                StepProfile { title: String::new(), seconds: 0.0, launches }
            };
            Ok(steps.iter().enumerate().map(step).collect())
        };
        choose(time).unwrap().tuning.by_shape.into_values().collect()
    }

    #[test]
    fn each_shape_gets_its_fastest_variant_unless_the_gain_is_noise() {
        let cost = |shape: &str, variant| match (shape, variant) {
            ("a", Variant::FewerSlices) => 0.9,
            ("a", Variant::MoreSlices) | ("b", Variant::ShallowRing) => 0.8,
            ("c", Variant::MoreSlices) => 0.99,
            _ => 1.0,
        };
        let kept = chosen(&[&["a", "b", "a", "c"]], cost, |_, _| 1.0);
        assert_eq!(kept, [Variant::MoreSlices, Variant::ShallowRing, Variant::Formula]);
    }

    #[test]
    fn a_step_keeps_the_formulas_if_its_winners_only_move_their_cost() {
        let cost = |_: &str, variant| if variant == Variant::FewerSlices { 0.5 } else { 1.0 };
        let rest = |step, tuning: &Tuning| if step == 0 && *tuning != Tuning::default() { 1.5 } else { 1.0 };
        assert_eq!(chosen(&[&["a"], &["b"]], cost, rest), [Variant::Formula, Variant::FewerSlices]);
    }

    #[test]
    fn the_persistent_kernel_is_kept_only_if_it_runs_and_clearly_gains() {
        let kept = |persistent: Option<f64>| {
            let step = |seconds| {
                let (kernel, launch, shape) = (String::new(), String::new(), Some("a".into()));
                let launches = vec![LaunchTime { kernel, launch, shape, seconds, bytes: 0 }];
                vec![StepProfile { title: String::new(), seconds, launches }]
            };
            let time = |trial| match trial {
                Trial::Launches(_) => Ok(step(1.0)),
                Trial::Persistent => persistent.map(step).ok_or(EngineError("refused".into())),
            };
            choose(time).unwrap().tuning.persistent["a"]
        };
        assert_eq!([Some(0.9), Some(0.99), Some(1.2), None].map(kept), [true, false, false, false]);
    }
}
