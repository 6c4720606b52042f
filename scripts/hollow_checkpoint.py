#!/usr/bin/env python3
"""Writes a full-size checkpoint whose weights are holes: it has real names, types and shapes, and takes no disk.

    hollow_checkpoint.py SOURCE OUT [--fill REGEX]

SOURCE is a folder with a config.json and either safetensors files, of which only headers and integer constants are
read, or a tensors.tsv with the columns name, dtype and shape. A name there may stand for many, as in
layers.{0..3,7}.{q,k}. Weights read as zero. --fill writes legal random bytes into the tensors whose names match, for
timing real reads; they do not make a sane model. Unless SOURCE has a tokenizer, a stand-in makes a token of each byte.
"""

import argparse
import functools
import itertools
import json
import math
import random
import re
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

LAYOUTS = Path(__file__).resolve().parent / "gguf_layouts"
TINY_MODEL = Path(__file__).resolve().parents[1] / "tests/golden/qwen3.6-bf16"
FIRST_ADDED_TOKEN = 248_044
# The constants of the n-gram hash, with their names among the keys of a GGUF file.
HASH_KEYS = {
    "layer_multipliers": "qwen4exp.ple.layer_multipliers",
    "ngram_heads_offsets": "qwen4exp.ple.head_offsets",
    "ngram_heads_vocab_sizes": "qwen4exp.ple.head_vocab_sizes",
}
ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "U16": 2, "BF16": 2, "F16": 2, "U32": 4, "I32": 4, "F32": 4, "I64": 8}
SHARD_BYTES = 5 * 10**9
POOL_BYTES = 1 << 24


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    constant: bytes = b""


def expand(pattern: str) -> Iterator[str]:
    """Every name that a pattern such as `layers.{0..3,7}.{q,k}` stands for."""

    def choices(group: str) -> Iterator[str]:
        for choice in group.split(","):
            first, _, last = choice.partition("..")
            yield from map(str, range(int(first), int(last) + 1)) if last else [first]

    parts = re.split(r"\{(.*?)\}", pattern)
    options = [list(choices(part)) if i % 2 else [part] for i, part in enumerate(parts)]
    return map("".join, itertools.product(*options))


def read_manifest(path: Path) -> Iterator[Tensor]:
    keys = json.loads((LAYOUTS / "qwen3.8-flash-next.json").read_text())
    for line in path.read_text(encoding="utf-8-sig").splitlines()[1:]:
        pattern, dtype, shape = line.split("\t")
        # A size that depends on the weights is written as a question mark.
        sizes = json.loads(shape.replace("?", "0"))
        for name in expand(pattern):
            key = HASH_KEYS.get(name.rsplit(".", 1)[-1])
            values = keys[key][1] if key else []
            yield Tensor(name, dtype, sizes, struct.pack(f"<{len(values)}q", *values))


def read_header(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        for name, entry in json.loads(file.read(length)).items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                file.seek(8 + length + start)
                constant = file.read(end - start) if entry["dtype"] == "I64" else b""
                yield Tensor(name, entry["dtype"], entry["shape"], constant)


def weight_files(source: Path) -> set[Path]:
    """Files that the index does not list hold something else, or the same weights again."""
    index = source / "model.safetensors.index.json"
    if index.is_file():
        return {source / file for file in json.loads(index.read_text())["weight_map"].values()}
    single = source / "model.safetensors"
    return {single} if single.is_file() else set(source.rglob("*.safetensors"))


def size(tensor: Tensor) -> int:
    return ITEM_BYTES[tensor.dtype] * math.prod(tensor.shape)


def split(tensors: list[Tensor]) -> list[list[Tensor]]:
    shards: list[list[Tensor]] = [[]]
    used = 0
    for tensor in tensors:
        if shards[-1] and used + size(tensor) > SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(tensor)
        used += size(tensor)
    return shards


@functools.cache
def pool(low: int, high: int) -> bytes:
    """Random bytes from low to high inclusive."""
    table = bytes(low + byte % (high - low + 1) for byte in range(256))
    return random.Random(low).randbytes(POOL_BYTES).translate(table)


def legal_bytes(name: str, dtype: str) -> bytes:
    """Bytes that are finite, and positive where they are scales, at any alignment."""
    if dtype in ("BF16", "F16", "F32"):
        return pool(0x43, 0x46) if "global_scale" in name else pool(0x38, 0x3B)
    if "scale" in name:
        return pool(0x70, 0x74) if dtype == "U8" and "csf" not in name else pool(0x30, 0x5F)
    return pool(0, 0x7E) if dtype == "F8_E4M3" else pool(0, 0xFF)


def contents(tensor: Tensor, fill: str | None) -> Iterator[bytes]:
    """The pieces to write for a tensor. With none, it stays a hole."""
    name, dtype, _, constant = tensor
    if constant:
        yield constant
    elif fill and re.search(fill, name):
        for done in range(0, size(tensor), POOL_BYTES):
            length = min(POOL_BYTES, size(tensor) - done)
            start = random.randint(0, POOL_BYTES - length)
            yield legal_bytes(name, dtype)[start : start + length]


def write_shard(path: Path, tensors: list[Tensor], fill: str | None) -> None:
    header: dict[str, Any] = {}
    end = 0
    for tensor in tensors:
        start, end = end, end + size(tensor)
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
        for tensor in tensors:
            file.seek(8 + len(text) + header[tensor.name]["data_offsets"][0])
            file.writelines(contents(tensor, fill))


def write_weights(out: Path, tensors: list[Tensor], fill: str | None) -> None:
    shards = split(tensors)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(out / file, shard, fill)
        weight_map |= {tensor.name: file for tensor in shard}
    index = {"metadata": {"total_size": sum(map(size, tensors))}, "weight_map": weight_map}
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def stand_in_tokenizer() -> tuple[dict[str, Any], dict[str, Any]]:
    """A tokenizer.json with the ids that the real control tokens have, and a config with a plain chat template."""
    tokenizer = json.loads((TINY_MODEL / "tokenizer.json").read_text(encoding="utf-8"))
    vocab = {text: id_ for text, id_ in tokenizer["model"]["vocab"].items() if id_ < 256}
    vocab |= {f"\u0120w{id_}": id_ for id_ in range(256, FIRST_ADDED_TOKEN)}
    tokenizer["model"] |= {"vocab": vocab, "merges": []}
    for id_, token in enumerate(tokenizer["added_tokens"], FIRST_ADDED_TOKEN):
        token["id"] = id_
    return tokenizer, json.loads((TINY_MODEL / "tokenizer_config.json").read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--fill", metavar="REGEX")
    args = parser.parse_args()
    source, out = args.source, args.out
    if (source / "tensors.tsv").is_file():
        tensors = sorted(read_manifest(source / "tensors.tsv"))
    else:
        tensors = sorted(tensor for file in weight_files(source) for tensor in read_header(file))
    if not tensors:
        parser.error(f"{source} has no tensors.tsv and no safetensors files")
    if out.exists() and any(out.iterdir()):
        parser.error(f"{out} is not empty")
    random.seed(0)
    out.mkdir(parents=True, exist_ok=True)
    for file in [*source.glob("*.json"), *source.glob("*.jinja")]:
        shutil.copyfile(file, out / file.name)
    write_weights(out, tensors, args.fill)
    if not (out / "tokenizer.json").exists():
        for name, contents in zip(["tokenizer.json", "tokenizer_config.json"], stand_in_tokenizer(), strict=True):
            (out / name).write_text(json.dumps(contents))
    print(f"{out}: {len(tensors):,} tensors, {sum(map(size, tensors)):,} bytes")


if __name__ == "__main__":
    main()
