//! Checks that a benchmark's weights are a fair load: streams that crowd onto the same experts read fewer bytes.

use std::collections::HashSet;

use sinter_engine::{EngineError, Sampled, Span, Tracer};
use sinter_ir::{Data, Graph, Op};

use super::throughput::{SHORT_DECODE_TOKENS, SHORT_PROMPT_TOKENS, random_prompt};

/// A traced step is slow, so only one in this many is counted.
const STEPS_APART: usize = 32;

/// The mean count of a layer's experts that a step uses, when all sequences decode greedily as in
/// `Column::DecodeStreams`: for the first stream, the first two, and so on. `None` if nothing is routed or the streams do not fit. Fails if a logit is not finite.
pub fn distinct_experts(executor: &mut dyn Tracer, graph: &Graph) -> Result<Option<Vec<f64>>, EngineError> {
    let route = |op: &Op| if let Op::Linear { route, .. } = *op { route } else { None };
    let routes: HashSet<_> = graph.nodes.iter().filter_map(|node| route(&node.op)).collect();
    let (limits, length) = (executor.limits(), SHORT_PROMPT_TOKENS + SHORT_DECODE_TOKENS);
    let pages_each = length.div_ceil(limits.page_tokens);
    if routes.is_empty() || length > limits.context_tokens || limits.sequences * pages_each > limits.pages {
        return Ok(None);
    }
    let pages: Vec<u32> = (0..(limits.sequences * pages_each) as u32).collect();
    let mut streams = Vec::new();
    for (sequence, pages) in pages.chunks(pages_each).enumerate() {
        let (mut tokens, mut next) = (random_prompt(limits.vocabulary, SHORT_PROMPT_TOKENS), 0);
        for start in (0..tokens.len()).step_by(limits.chunk_tokens) {
            let end = tokens.len().min(start + limits.chunk_tokens);
            next = executor.step(&[Span::new(sequence, &tokens[..end], start, pages)])?[0].token();
        }
        tokens.push(next);
        streams.push((tokens, pages));
    }

    let (mut totals, mut layers) = (vec![0; limits.sequences], 0);
    for step in 1..SHORT_DECODE_TOKENS {
        let numbered = streams.iter().enumerate();
        let spans =
            Vec::from_iter(numbered.map(|(at, (tokens, pages))| Span::new(at, tokens, tokens.len() - 1, pages)));
        let next: Vec<u32> = if step % STEPS_APART == 0 {
            executor.trace(&spans, &mut |captured| {
                if let (Data::I64(ids), true) = (&captured.data, routes.contains(&captured.value)) {
                    let mut seen = HashSet::<i64>::new();
                    for (total, picks) in totals.iter_mut().zip(ids.chunks(ids.len() / spans.len())) {
                        seen.extend(picks);
                        *total += seen.len();
                    }
                    layers += 1;
                }
            })?;
            (0..spans.len()).map(|row| likeliest(&executor.logits(row)?)).collect::<Result<_, _>>()?
        } else {
            executor.step(&spans)?.iter().map(Sampled::token).collect()
        };
        streams.iter_mut().zip(next).for_each(|((tokens, _), token)| tokens.push(token));
    }
    Ok((layers > 0).then(|| totals.iter().map(|&total| total as f64 / layers as f64).collect()))
}

fn likeliest(logits: &[f32]) -> Result<u32, EngineError> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Err(EngineError("these weights give logits that are not finite, so their timings mean nothing".into()));
    }
    Ok((0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1)).map_or(0, |(token, _)| token))
}
