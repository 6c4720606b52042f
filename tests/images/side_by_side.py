"""Times transformers' vision tower in bfloat16 on a GPU, and then Sinter's, on one 1920 x 1080 image.

Usage: side_by_side.py SINTER CHECKPOINT [FLAGS OF sinter bench]. Both towers have random weights.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

PATCH_ROWS, PATCH_COLUMNS = 1088 // 16, 1920 // 16
RUNS = 10


def median_ms(work: Callable[[], object]) -> float:
    times = []
    for _ in range(2 + RUNS):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return round(statistics.median(times[2:]), 1)


def time_transformers(checkpoint: str) -> dict[str, float]:
    config: Any = AutoConfig.from_pretrained(checkpoint)
    with torch.device("meta"):
        empty = AutoModelForImageTextToText.from_config(config, attn_implementation="sdpa").model.visual
    with torch.device("cuda"):
        tower = type(empty)(empty.config).bfloat16().eval()
    on_host = torch.rand(PATCH_ROWS * PATCH_COLUMNS, 3 * 2 * 16 * 16) * 2 - 1
    on_device, grid = on_host.cuda().bfloat16(), torch.tensor([[1, PATCH_ROWS, PATCH_COLUMNS]], device="cuda")
    with torch.inference_mode():
        return {
            "pixels_on_device_ms": median_ms(lambda: tower(on_device, grid)),
            "pixels_on_host_ms": median_ms(lambda: tower(on_host.cuda(), grid)),
        }


if __name__ == "__main__":
    sinter, folder, *flags = sys.argv[1:]
    print(f"transformers on {torch.cuda.get_device_name()}, torch {torch.__version__}:", end=" ")
    print(json.dumps(time_transformers(folder)), flush=True)
    torch.cuda.empty_cache()
    bench = [sinter, "bench", "--model", folder, "--dummy-weight", "--image", "1920x1080", "--runs", str(RUNS)]
    subprocess.run([*bench, *flags], check=True)
