"""Scores a small local task with lm-eval, on transformers and through Sinter, and holds the results to each other.

It needs `pip install 'lm-eval[api]' transformers torch accelerate`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from server import Json, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Both sides compute in f32, and a sum has at most a few dozen log-probabilities.
TOLERANCE = 2e-3
# Each has its right answer first. The last one ends where the model's likeliest next token is its end token.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"]),
    ("Water freezes when it gets", ["cold", "warm", "loud"]),
    ("Seven times eight is", ["56", "54", "64"]),
    ("The opposite of early is", ["late", "soon", "morning"]),
    ("A spider has this many legs:", ["eight", "six", "four"]),
    ("Bees make", ["honey", "milk", "glass"]),
    ("The largest planet of our sun is", ["Jupiter", "Earth", "Mars"]),
    ("In German, a cat is called", ["Katze", "Hund", "Käse"]),
    ("Monday, Tuesday, Wednesday,", ["Thursday", "Sunday", "January"]),
    ("The square root of 169 is", ["13", "12", "14"]),
    ("<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\nHi!", ["How can I help you today?", "Go away."]),
]
TASKS: dict[str, Json] = {
    "local_choice": {"output_type": "multiple_choice", "doc_to_choice": "answers", "doc_to_target": 0},
    "local_perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{question}} {{answers[0]}}."},
    "local_generation": {
        "output_type": "generate_until",
        "doc_to_target": " {{answers[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
    },
}


def write_tasks(folder: Path) -> None:
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": q, "answers": a}) + "\n" for q, a in QUESTIONS))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "question"} | source | task))


def evaluate(folder: Path, backend: str, settings: str) -> tuple[Json, Json]:
    """Each task's scores, and the model's response to each of its requests."""
    output = folder / backend
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", settings, "--device", "cpu"]
    command += ["--tasks", ",".join(TASKS), "--include_path", str(folder), "--batch_size", "8"]
    subprocess.run([*command, "--log_samples", "--output_path", str(output)], check=True)
    responses = {}
    for name in TASKS:
        samples = map(json.loads, next(output.rglob(f"samples_{name}_*.jsonl")).read_text().splitlines())
        ordered = sorted(samples, key=lambda sample: sample["doc_id"])
        responses[name] = [response for sample in ordered for response in sample["filtered_resps"]]
    return json.loads(next(output.rglob("results_*.json")).read_text())["results"], responses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_tasks(folder)
        with serve(binary, MODEL, ["--device", "cpu", "--max-context", "2048"], quiet=True) as server:
            scores, ours = evaluate(folder, "local-completions", f"model={MODEL},base_url={server.url}/v1/completions")
        expected, theirs = evaluate(folder, "hf", f"pretrained={MODEL},dtype=float32")

    pairs = list(zip(ours["local_choice"], theirs["local_choice"], strict=True))
    assert all(a[1] == b[1] for a, b in pairs), "they disagree on which answers are greedy"
    errors = [abs(float(a[0]) - float(b[0])) for a, b in pairs]
    errors += [
        abs(float(a) - float(b)) for a, b in zip(ours["local_perplexity"], theirs["local_perplexity"], strict=True)
    ]
    assert max(errors) < TOLERANCE, errors
    assert ours["local_generation"] == theirs["local_generation"], (
        ours["local_generation"],
        theirs["local_generation"],
    )
    for task, metric in [("local_choice", "acc"), ("local_choice", "acc_norm"), ("local_generation", "exact_match")]:
        assert scores[task][f"{metric},none"] == expected[task][f"{metric},none"], (scores[task], expected[task])
    for task, metric in [
        ("local_choice", "acc"),
        ("local_perplexity", "word_perplexity"),
        ("local_generation", "exact_match"),
    ]:
        ours_score, their_score = (results[task][f"{metric},none"] for results in (scores, expected))
        print(f"{task}, {metric}: {ours_score:.5f} through Sinter, {their_score:.5f} on transformers")
    print(f"passed: {len(errors)} log-likelihoods agree within {max(errors):.1e}")


if __name__ == "__main__":
    main()
