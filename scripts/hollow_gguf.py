#!/usr/bin/env python3
"""Writes a full-size GGUF file that takes no disk, with the keys, shapes and types that llama.cpp's tools give it.

    hollow_gguf.py qwen3.6-35b-a3b Q4_K_M OUT.gguf [--fill REGEX]

The models are those in gguf_layouts/, and the quantisations are the columns of their tables. Weights read as zero.
--fill writes random codes with small scales into the tensors whose names match, so that llama.cpp can be timed on the
same file. The tokenizer is the stand-in of hollow_checkpoint.py.
"""

import argparse
import csv
import functools
import json
import math
import random
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from hollow_checkpoint import LAYOUTS, expand, stand_in_tokenizer

ALIGNMENT, POOL_BLOCKS = 32, 100_003
VALUES = {
    "UINT32": (4, "I"),
    "INT32": (5, "i"),
    "FLOAT32": (6, "f"),
    "BOOL": (7, "?"),
    "STRING": (8, ""),
    "UINT64": (10, "Q"),
}
ARRAY = 9


class Type(NamedTuple):
    id: int
    block_elements: int
    block_bytes: int
    scale_offsets: tuple[int, ...] = (0,)


TYPES = {
    "F32": Type(0, 1, 4), "F16": Type(1, 1, 2), "BF16": Type(30, 1, 2), "Q4_0": Type(2, 32, 18),
    "Q5_0": Type(6, 32, 22), "Q5_1": Type(7, 32, 24, (0, 2)), "Q8_0": Type(8, 32, 34),
    "Q2_K": Type(10, 256, 84, (80, 82)), "Q3_K": Type(11, 256, 110, (108,)), "Q4_K": Type(12, 256, 144, (0, 2)),
    "Q5_K": Type(13, 256, 176, (0, 2)), "Q6_K": Type(14, 256, 210, (208,)), "IQ2_XXS": Type(16, 256, 66),
    "IQ3_XXS": Type(18, 256, 98), "IQ4_NL": Type(20, 32, 18), "IQ3_S": Type(21, 256, 110), "IQ2_S": Type(22, 256, 82),
    "IQ4_XS": Type(23, 256, 136), "IQ1_M": Type(29, 256, 56, (54,)),
}  # fmt: skip


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def key_and_value(key: str, kind: str, value: object) -> bytes:
    tag, code = VALUES[kind]

    def one(item: object) -> bytes:
        return text(item) if isinstance(item, str) else struct.pack("<" + code, item)

    if isinstance(value, list):
        return text(key) + struct.pack("<IIQ", ARRAY, tag, len(value)) + b"".join(map(one, value))
    return text(key) + struct.pack("<I", tag) + one(value)


def tokenizer_keys(size: int) -> dict[str, tuple[str, Any]]:
    tokenizer, config = stand_in_tokenizer()
    normal, control, user_defined, unused = 1, 3, 4, 5
    known = {id_: (token, normal) for token, id_ in tokenizer["model"]["vocab"].items()}
    known |= {t["id"]: (t["content"], control if t["special"] else user_defined) for t in tokenizer["added_tokens"]}
    tokens = [known.get(id_, (f"[PAD{id_}]", unused)) for id_ in range(size)]
    return {
        "tokenizer.ggml.tokens": ("STRING", [token for token, _ in tokens]),
        "tokenizer.ggml.token_type": ("INT32", [kind for _, kind in tokens]),
        "tokenizer.ggml.merges": ("STRING", []),
        "tokenizer.chat_template": ("STRING", config["chat_template"]),
    }


@functools.cache
def pool(type_name: str, mean: float) -> bytes:
    """Legal random blocks. `mean` applies to plain floats."""
    kind = TYPES[type_name]
    if kind.block_elements == 1:
        packed = (
            struct.pack("<e" if type_name == "F16" else "<f", random.gauss(mean, 0.02)) for _ in range(POOL_BLOCKS)
        )
        return b"".join(value[-kind.block_bytes :] for value in packed)
    blocks = bytearray(random.randbytes(POOL_BLOCKS * kind.block_bytes))
    for start in range(0, len(blocks), kind.block_bytes):
        # Scales are float16. For IQ1_M this sets only the scale's top four bits, which is enough.
        for offset in kind.scale_offsets:
            struct.pack_into("<e", blocks, start + offset, random.choice([-1, 1]) * random.uniform(1e-4, 2e-4))
    return bytes(blocks)


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=sorted(path.stem for path in LAYOUTS.glob("*.tsv")))
    parser.add_argument("quantisation")
    parser.add_argument("out", type=Path, help="a new file")
    parser.add_argument("--fill", metavar="REGEX")
    args = parser.parse_args()
    random.seed(0)
    rows = list(csv.DictReader((LAYOUTS / f"{args.model}.tsv").read_text().splitlines(), delimiter="\t"))
    if args.quantisation not in (known := list(rows[0])[2:]):
        parser.error(f"the quantisation must be one of {', '.join(known)}")
    if args.out.exists():
        parser.error(f"{args.out} exists")
    tensors = {
        name: (json.loads(f"[{row['shape']}]"), row[args.quantisation]) for row in rows for name in expand(row["name"])
    }
    keys = json.loads((LAYOUTS / f"{args.model}.json").read_text())
    keys |= tokenizer_keys(tensors["token_embd.weight"][0][1])

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(key_and_value(key, *typed) for key, typed in keys.items())
    places, end = {}, 0
    for name, (shape, type_name) in tensors.items():
        kind = TYPES[type_name]
        places[name] = (end, math.prod(shape) // kind.block_elements * kind.block_bytes)
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind.id, end)
        end += padded(places[name][1])
    with args.out.open("xb") as file:
        file.write(header)
        file.truncate(padded(len(header)) + end)
        for name, (start, size) in places.items():
            if args.fill and re.search(args.fill, name):
                blocks = pool(tensors[name][1], 1.0 if "norm" in name else -1.0 if name.endswith("ssm_a") else 0.0)
                file.seek(padded(len(header)) + start)
                file.writelines(blocks[: size - done] for done in range(0, size, len(blocks)))
    print(f"{args.out}: {len(tensors):,} tensors, {end:,} bytes")


if __name__ == "__main__":
    main()
