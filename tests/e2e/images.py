"""Holds a running server to the golden answers for an image, on all three APIs.

Usage: images.py SINTER [FLAGS OF sinter serve]
"""

import base64
import json
import math
import struct
import sys
from pathlib import Path

from server import Json, Server, serve

GOLDEN = Path(__file__).resolve().parent.parent / "golden"
IMAGE = GOLDEN / "images/image.png"
GREEDY = {"temperature": 0, "max_tokens": 40}


def recorded_logits(folder: Path) -> list[tuple[float, ...]]:
    """Those from which each token of the reply was chosen."""
    data = (folder / "expected_image.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entry = json.loads(data[8:start])["greedy_logits"]
    first, end = entry["data_offsets"]
    return list(struct.iter_unpack(f"<{entry['shape'][1]}f", data[start + first : start + end]))


def check(server: Server, folder: Path, exact: bool) -> None:
    expected = json.loads((folder / "expected_image.json").read_text())
    system, text = expected["messages"][0], expected["messages"][1]["content"][1]
    data = base64.b64encode(IMAGE.read_bytes()).decode()

    def chat(url: str) -> Json:
        messages = [system, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}]
        return server.post("/v1/chat/completions", {"messages": messages, "logprobs": True, **GREEDY})

    reply = chat(f"data:image/png;base64,{data}")
    assert reply["usage"]["prompt_tokens"] == len(expected["input_ids"])
    assert reply["choices"][0]["message"]["content"] == expected["greedy_text"], reply
    for found, logits in zip(reply["choices"][0]["logprobs"]["content"], recorded_logits(folder), strict=True):
        wanted = max(logits) - math.log(sum(map(math.exp, logits)))
        # A logit's error, for the chosen token and for the total, at twice that of transformers in bfloat16.
        relative = 1e-4 if exact else 2 * expected["bf16_vs_f32"]["worst_position_rel_l2"]
        assert abs(found["logprob"] - wanted) <= 2 * relative * max(map(abs, logits)), (found, wanted)

    again = chat(IMAGE.as_uri())
    assert again["choices"][0]["message"]["content"] == expected["greedy_text"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > len(expected["input_ids"]) - 8
    # It has as many tokens as the first, once it is resized.
    other = chat((GOLDEN / "images/tiny.png").as_uri())["usage"]
    assert other["prompt_tokens"] == len(expected["input_ids"])
    assert other["prompt_tokens_details"]["cached_tokens"] <= expected["input_ids"].index(364)

    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    body = {"system": system["content"], "messages": [{"role": "user", "content": [block, text]}], **GREEDY}
    assert server.post("/v1/messages", body)["content"][0]["text"] == expected["greedy_text"]
    parts = [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}, {**text, "type": "input_text"}]
    body = {"instructions": system["content"], "input": [{"role": "user", "content": parts}], **GREEDY}
    assert server.post("/v1/responses", body)["output"][0]["content"][0]["text"] == expected["greedy_text"]


if __name__ == "__main__":
    binary, *flags = sys.argv[1:]
    flags += ["--cpu-activations", "f32"]
    flags += ["--max-context", "256", "--prefill-chunk", "30", "--allowed-local-media-path", str(IMAGE.parent)]
    for name in ["flash-next-bf16", "flash-next-fp4-local"]:
        with serve(Path(binary), str(GOLDEN / name), flags) as running:
            check(running, GOLDEN / name, exact="cpu" in flags)
        print(f"{name}: an image gives the recorded reply on every API")
