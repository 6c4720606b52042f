"""Describes what llama.cpp's converter makes of a tiny checkpoint, without keeping its weights.

Nearly every tensor of the GGUF file is elements of the checkpoint in another order. Converting a checkpoint whose
elements are their own indices shows that order, and a few strides describe it.
"""

import json
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import save_file

if TYPE_CHECKING:
    from gguf import GGUFReader

Json = dict[str, Any]


def convert(config: Json, tensors: dict[str, torch.Tensor], folder: Path, out: Path) -> "GGUFReader":
    """Gives the reader of a file in F32 that has no tokenizer."""
    sys.path[:0] = [os.environ["LLAMA_CPP"] + "/gguf-py", os.environ["LLAMA_CPP"]]
    import convert_hf_to_gguf
    import gguf
    from conversion import base, deepseek

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {str(id_): id_ for id_ in range(config.get("text_config", config)["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))
    save_file(tensors, folder / "model.safetensors")
    # The converter keeps its flags in its classes, so each run needs a process of its own.
    if (child := os.fork()) == 0:
        prepare = base.TextModel.prepare_metadata

        def prepare_without_vocabulary(model: base.TextModel, vocab_only: bool) -> None:
            model.set_vocab = lambda: None
            prepare(model, vocab_only)

        def stack_experts(model: base.TextModel, layer: int, matrix: str, key: gguf.MODEL_TENSOR) -> list[str]:
            names = [f"layers.{layer}.ffn.experts.{e}.{matrix}.weight" for e in range(config["n_routed_experts"])]
            stack = torch.stack([tensors[name].float() for name in names])
            model.gguf_writer.add_tensor(model.format_tensor_name(key, layer), stack.numpy())
            return names

        base.TextModel.prepare_metadata = prepare_without_vocabulary
        # This converter takes experts only in MXFP4, and keeps other tensors in their own type.
        deepseek.DeepseekV4Model._write_mxfp4_expert_tensor = stack_experts
        deepseek.DeepseekV4Model.tensor_force_quant = lambda *_: False
        # It then reads config.json as it is, like the versions that converted the published files.
        base.AutoConfig = None
        sys.argv = ["convert", str(folder), "--outfile", str(out), "--outtype", "f32", "--no-lazy"]
        try:
            convert_hf_to_gguf.main()
            os._exit(0)
        except BaseException:
            logging.getLogger(__name__).exception("cannot convert %s", folder)
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        raise RuntimeError("the converter failed")
    return gguf.GGUFReader(out)


def as_runs(indices: list[int]) -> list[list[int]]:
    """Each run is a start, and then a count and a stride for each of its loops, the innermost first."""
    runs = [[index] for index in indices]
    while True:
        merged, at = [], 0
        while at < len(runs):
            first, count = runs[at], 1
            stride = runs[min(at + 1, len(runs) - 1)][0] - first[0]
            while at + count < len(runs) and runs[at + count] == [first[0] + count * stride, *first[1:]]:
                count += 1
            merged.append([*first, count, stride] if count > 1 else first)
            at += count
        if len(merged) == len(runs):
            return runs
        runs = merged


def describe_values(values: np.ndarray, places: np.ndarray, source: np.ndarray) -> Json:
    """The elements of the source, perhaps with 1 added to each, or failing that the values themselves."""
    if values.dtype == np.int32:
        return {"integers": values.tolist()}
    for added in [0, 1]:
        indices = np.nan_to_num(places - added).clip(0, len(source) - 1).astype(np.int64)
        if np.array_equal(source[indices] + np.float32(added), values):
            return {"runs": as_runs(indices.tolist())} | ({"add": added} if added else {})
    return {"values": [float(str(value)) for value in values]}


def describe_gguf(config: Json, tensors: dict[str, torch.Tensor], folder: Path, out: Path) -> Json:
    source = torch.cat([tensor.flatten().float() for tensor in tensors.values()])
    counting = torch.arange(len(source), dtype=torch.float32).split([tensor.numel() for tensor in tensors.values()])
    indexed = {name: part.reshape(tensors[name].shape).clone() for name, part in zip(tensors, counting, strict=True)}
    places = {t.name: t.data.flatten() for t in convert(config, indexed, folder, folder / "indices.gguf").tensors}
    file = convert(config, tensors, folder, out)
    architecture = file.fields["general.architecture"].contents()
    keys = {key: field.contents() for key, field in file.fields.items() if key.startswith(architecture + ".")}
    return {
        "architecture": architecture,
        "keys": {
            key.partition(".")[2]: float(str(np.float32(value))) if isinstance(value, float) else value
            for key, value in keys.items()
        },
        "tensors": [
            [t.name, t.shape.tolist(), describe_values(t.data.flatten(), places[t.name], source.numpy())]
            for t in file.tensors
        ],
    }
