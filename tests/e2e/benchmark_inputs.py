"""Makes the inputs of the manual's benchmarks from the repository alone, and has Sinter read them."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

REPOSITORY = Path(__file__).resolve().parents[2]
# The published misses of an LRU cache for each layer under real routing, by the share of experts that it holds.
REAL_MISSES = {0.10: 0.322, 0.22: 0.160, 0.33: 0.096}


def run(*words: object) -> str:
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout


def script(name: str, *words: object) -> None:
    run(sys.executable, REPOSITORY / "scripts" / name, *words)


def miss_share(trace: np.ndarray, slots: int) -> float:
    """As it was published: the cache starts empty for each 256 tokens, and is scored from the 64th."""
    misses = scored = 0
    for document in trace.transpose(1, 0, 2).reshape(-1, 256, trace.shape[2]):
        cache = functools.lru_cache(slots)(int)
        list(map(cache, document[:64].ravel().tolist()))
        warm = cache.cache_info().misses
        scored += len(list(map(cache, document[64:].ravel().tolist())))
        misses += cache.cache_info().misses - warm
    return misses / scored


def main() -> None:
    sinter = sys.argv[1]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        script("routing_trace.py", "switch", scratch / "switch.npy")
        trace = np.load(scratch / "switch.npy")
        assert trace.dtype == np.uint16 and trace.shape == (2048, 48, 10) and trace.max() == 511
        for share, real in REAL_MISSES.items():
            synthetic = miss_share(trace, round(512 * share))
            print(f"with {share:.0%} cached, {synthetic:.1%} miss; under real routing {real:.1%} do")
            assert abs(synthetic / real - 1) < 0.1

        for model, quantisation in [("qwen3.6-35b-a3b", "Q4_K_M"), ("qwen3.8-flash-next", "IQ3_S")]:
            script("hollow_gguf.py", model, quantisation, file := scratch / f"{model}.gguf")
            report = json.loads(run(sinter, "inspect", file, "--json", "--vram", "24GiB", "--ram", "96GiB"))
            assert report["plan"]["context_tokens"] == 65536, report["plan"]

        script("hollow_checkpoint.py", REPOSITORY / "tests/golden/flash-next-bf16", scratch / "tiny", "--fill", "ngram")
        flags = ["--dummy-weight", "--device", "cpu", "--columns", "ttft", "--runs", 1, "--json"]
        assert json.loads(run(sinter, "bench", scratch / "tiny", *flags))["ttft_128_ms"] > 0
    print("passed")


if __name__ == "__main__":
    main()
