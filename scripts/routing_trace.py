#!/usr/bin/env python3
"""Writes synthetic expert routing for Qwen3.8-Flash-Next, as `sinter bench --routing-trace` reads it. Needs NumPy.

    routing_trace.py switch switch.npy

`long` imitates one answer of 2,048 tokens, and `switch` four answers of 512, each on a new subject. In each layer a
token takes the experts with the highest sum of several normal terms, which change at different rates. Their weights
are fitted to published hit rates of LRU caches under real routing. Layers are independent and there are no token ids,
so a trace gives a realistic number of misses, but cannot judge prefetching or tell close cache policies apart.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

TOKENS, LAYERS, EXPERTS, TOP_K = 2048, 48, 512, 10
ANSWERS = {"long": 1, "switch": 4}
# The weights of the terms that are drawn once for the model, for a subject, for an answer and for a token.
MODEL, SUBJECT, ANSWER, TOKEN = 1.0, 1.4, 0.8, 1.0
# The terms that drift: each one's weight, and the tokens over which its correlation falls to 1/e.
DRIFTS = [(1.0, 64.0), (1.1, 8.0), (1.6, 1.5)]


def picks(answers: int, seed: int) -> Iterator[NDArray[np.intp]]:
    """Each token's experts in every layer."""
    generator = np.random.default_rng(seed)

    def normal(weight: float) -> NDArray[np.float32]:
        return np.float32(weight) * generator.standard_normal((LAYERS, EXPERTS), dtype=np.float32)

    popularity = normal(MODEL)
    for _ in range(answers):
        steady = popularity + normal(SUBJECT) + normal(ANSWER)
        drifting = [normal(weight) for weight, _ in DRIFTS]
        for _ in range(TOKENS // answers):
            scores = steady + normal(TOKEN)
            for term, (weight, tokens) in zip(drifting, DRIFTS, strict=True):
                kept = math.exp(-1 / tokens)
                term *= kept
                term += normal(weight * math.sqrt(1 - kept**2))
                scores += term
            yield np.sort(np.argpartition(scores, -TOP_K)[:, -TOP_K:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=ANSWERS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with args.out.open("wb") as file:
        np.save(file, np.array(list(picks(ANSWERS[args.workload], args.seed)), dtype=np.uint16))


if __name__ == "__main__":
    main()
