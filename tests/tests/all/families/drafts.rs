//! Each family's draft head on the executors, in rounds whose draft is always taken back.

use sinter_engine::{Device, OPEN_DRAFT, Span};
use sinter_ir::DRAFT_ENTRY;

use super::{F32_TOLERANCE, for_each_family, open, options, sorted};
use crate::kernels::devices;
use crate::speculation::distance;

/// The rounds cross the end of the first KV page.
const PROMPT_TOKENS: usize = 63;

#[test]
#[ignore = "a sweep, which CI runs"]
fn drafts_match_transformers_and_leave_no_trace_when_rejected() {
    for_each_family(|golden, folder| {
        if golden.recipe["draft"].is_null() {
            return;
        }
        let (model, (of_model, of_head)) =
            (open(folder, &[DRAFT_ENTRY]), golden.logits.split_at(golden.positions.len()));
        let of_bf16 = sorted(serde_json::from_value(golden.recorded["bf16_errors"].clone()).unwrap());
        for device in [Device::Cpu].into_iter().chain(devices()) {
            let mut executor = sinter_backend::load_unchecked(&model, &options(device)).unwrap();
            let prompt = Span::new(0, &golden.tokens[..PROMPT_TOKENS], 0, &[1, 0]);
            executor.step(std::slice::from_ref(&prompt)).unwrap();
            executor.drafter().unwrap().absorb(&prompt).unwrap();
            let [mut verified, mut drafted] = [Vec::new(), Vec::new()];
            for start in PROMPT_TOKENS..golden.tokens.len() {
                let tokens = [&golden.tokens[..=start], &[OPEN_DRAFT]].concat();
                executor.step(&[Span::new(0, &tokens, start, &[1, 0]).with_drafts(start - 1)]).unwrap();
                let row = |position| golden.positions.iter().position(|&recorded| recorded == position);
                verified.extend(row(start).map(|row| distance(&executor.logits(0).unwrap(), &of_model[row])));
                let drafter = executor.drafter().unwrap();
                drafted.extend(row(start - 1).map(|row| distance(&drafter.draft_logits().unwrap(), &of_head[row])));
                drafter.commit(&[1]).unwrap();
            }
            // Kernels are held to the median, since a router's near tie may fall the other way in bf16.
            for errors in [verified, drafted].map(sorted) {
                let (found, allowed) = match device {
                    Device::Cpu => (errors[errors.len() - 1], F32_TOLERANCE),
                    _ => (errors[errors.len() / 2], 2.0 * of_bf16[of_bf16.len() / 2]),
                };
                eprintln!("  {device:?} is off by {found:.1e} of the {allowed:.1e} allowed");
                assert!(found <= allowed, "{errors:?}");
            }
        }
    });
}
