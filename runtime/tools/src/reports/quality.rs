//! The results of `sinter eval`: a row for each choice of `--quantize`.

use serde_json::json;

use crate::quality::Quality;

pub fn table(rows: &[(String, Quality)], max_kl: f64, passes: impl Fn(&Quality) -> bool) -> String {
    let (first, width) = (rows[0].1, rows.iter().map(|row| row.0.len()).fold("reference".len(), usize::max));
    let mut lines = vec![
        format!("{} predictions; a choice passes with a mean KL of at most {max_kl}", first.positions),
        format!("{:width$}  perplexity   mean KL    99% KL  worst KL  same top-1", ""),
        format!("{:width$}  {:10.3}", "reference", first.reference_perplexity),
    ];
    for (name, quality @ Quality { perplexity, mean_kl, tail_kl, worst_kl, top1_agreement, .. }) in rows {
        let (percent, verdict) = (100.0 * top1_agreement, if passes(quality) { "passed" } else { "FAILED" });
        lines.push(format!(
            "{name:width$}  {perplexity:10.3}  {mean_kl:8.5}  {tail_kl:8.4}  {worst_kl:8.4}  {percent:9.1}%  {verdict}"
        ));
    }
    lines.join("\n")
}

pub fn as_json(rows: &[(String, Quality)], max_kl: f64, passes: impl Fn(&Quality) -> bool) -> String {
    let choice = |(name, quality): &(String, Quality)| {
        json!({
            "quantize": name,
            "perplexity": quality.perplexity,
            "mean_kl": quality.mean_kl,
            "p99_kl": quality.tail_kl,
            "worst_kl": quality.worst_kl,
            "top1_agreement": quality.top1_agreement,
            "passed": passes(quality),
        })
    };
    let (first, choices) = (rows[0].1, Vec::from_iter(rows.iter().map(choice)));
    json!({"predictions": first.positions, "stored_perplexity": first.reference_perplexity, "max_kl": max_kl, "choices": choices})
        .to_string()
}
