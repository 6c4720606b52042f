"""Records what transformers computes for the tiny model of each family.

Usage: LLAMA_CPP=SOURCE_FOLDER python record.py [--keep FOLDER] [NAME ...]

A family's folder has a `recipe.json`, which is written by hand. This adds `recorded.json` and `logits.f32`. No weight
is kept: each follows from its place among all the model's elements, by a hash that the Rust test repeats.
"""

import argparse
import copy
import itertools
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from gguf_views import describe_gguf
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

HERE = Path(__file__).resolve().parent
TOKENS = 80
# Around the start, the windows, the end of the first KV page and the test's first decode step.
POSITIONS = [0, 1, 7, 16, 33, 50, 63, 64, 71, 72, 76, 79]
BYTE_TYPES = {"U8": torch.uint8, "I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]


class Kind(NamedTuple):
    """Elements lie evenly within `spread` of `centre`."""

    dtype: str
    shape: tuple[int, ...]
    centre: float
    spread: float


def kind_of(name: str, initial: torch.Tensor) -> Kind:
    """A range in which the weight matters, and activations keep their size."""
    special = {
        "dt_bias": (-2.0, 1.5),
        "correction_bias": (0.0, 0.1),
        "router.scale": (8.0, 2.0),
        "conv1d.weight": (0.0, 0.7),
        "embed": (0.0, 1.0),
        "ape": (0.0, 1.0),
    }
    if initial.ndim > 1 and not name.endswith("bias"):
        usual = (0.0, round(math.sqrt(3 / initial.shape[-1]), 2))
    else:
        usual = (1.0, 0.25) if bool((initial == 1).all()) else (0.0, 0.5)
    return Kind("BF16", tuple(initial.shape), *next((r for word, r in special.items() if word in name), usual))


def model_class(config: transformers.PreTrainedConfig) -> type:
    is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText


def copies(draft: Json) -> dict[str, str]:
    """The start of the names of some of the model's tensors, and of their counterparts in the draft head."""
    return {**draft["layers"], **draft.get("other_copies", {})}


def is_of_head(name: str, draft: Json) -> bool:
    own = [draft.get(role) for role in ["embedding_norm", "hidden_norm", "norm", "join", "join_streams"]]
    return name in own or name.startswith(tuple(copies(draft).values()))


def list_tensors(recipe: Json, folder: Path) -> dict[str, Kind]:
    """What transformers saves for the config in `folder`, with the recipe's draft head and quantised experts."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class(config).from_config(config).save_pretrained(folder / "saved")
    kinds = {name: kind_of(name, t) for name, t in load_file(folder / "saved/model.safetensors").items()}
    for saved, published in recipe.get("published_names", {}).items():
        kinds = {name.replace(saved, published): kind for name, kind in kinds.items()}
    for name in [name for name in kinds if name.endswith("tid2eid")]:
        kinds[name] = Kind("I64", kinds[name].shape, config.n_routed_experts / 2, config.n_routed_experts / 2)
    if draft := recipe.get("draft"):
        for layer, head in copies(draft).items():
            kinds |= {name.replace(layer, head): kind for name, kind in kinds.items() if name.startswith(layer)}
        if draft.get("one_stream"):
            kinds = {name: kind for name, kind in kinds.items() if not (".hc_" in name and is_of_head(name, draft))}
        norm, width = kinds[draft["model_norm"]], config.get_text_config().hidden_size
        kinds |= {draft[role]: norm for role in ["embedding_norm", "hidden_norm", "norm"]}
        joins = [draft[role] for role in ["join", "join_streams"] if role in draft]
        kinds |= dict.fromkeys(joins, kind_of("", torch.empty(width, 2 * width // len(joins))))
    for name in [name for name in kinds if re.fullmatch(recipe.get("mxfp4", ""), name)]:
        experts, cols, rows = kinds.pop(name).shape
        kinds[name + "_blocks"] = Kind("U8", (experts, rows, cols // 32, 16), 128, 128)
        kinds[name + "_scales"] = Kind("U8", (experts, rows, cols // 32), 123, 1)
    for dtype, pattern in recipe.get("scaled", {}).items():
        for name in [name for name in kinds if re.fullmatch(pattern, name)]:
            (rows, cols), scale = kinds[name].shape, name.removesuffix("weight") + "scale"
            if dtype == "I8":
                kinds[name] = Kind(dtype, (rows, cols // 2), 128, 128)
                kinds[scale] = Kind("F8_E8M0", (rows, cols // 32), 123, 1)
            else:
                # The bytes of the negative codes lie beyond a NaN, so these are all positive.
                kinds[name] = Kind(dtype, (rows, cols), 32, 32)
                kinds[scale] = Kind("F8_E8M0", (-(-rows // 128), -(-cols // 128)), 123, 2)
    return kinds


def as_patterns(kinds: dict[str, Kind]) -> list[tuple[str, Kind]]:
    """Joins names that differ in one word, as in `layers.{0,1}.{k_proj,v_proj}.weight`."""
    entries = [(tuple(name.split(".")), kind) for name, kind in sorted(kinds.items())]
    for place in reversed(range(max(len(words) for words, _ in entries))):
        groups: dict[tuple[tuple[str, ...], tuple[str, ...], Kind], list[str]] = {}
        for words, kind in entries:
            groups.setdefault((words[:place], words[place + 1 :], kind), []).extend(words[place : place + 1])
        entries = [
            ((*head, *(["{" + ",".join(middle) + "}"] if len(middle) > 1 else middle), *tail), kind)
            for (head, tail, kind), middle in groups.items()
        ]
    return [(".".join(words), kind) for words, kind in entries]


def draw(patterns: list[tuple[str, Kind]]) -> Tensors:
    """Element n of the whole model comes from SplitMix64's output for n. Floats are cut off to bf16."""
    tensors, start = {}, 0
    for pattern, (dtype, shape, centre, spread) in patterns:
        for words in itertools.product(*(word.strip("{}").split(",") for word in pattern.split("."))):
            z = np.arange(start + 1, start + 1 + math.prod(shape), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            values = (centre + spread * ((z >> np.uint64(40)) / 2**23 - 1)).reshape(shape)
            cut = torch.from_numpy((values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32))
            if dtype in BYTE_TYPES:
                tensor = torch.from_numpy(values.astype(np.uint8)).view(BYTE_TYPES[dtype])
            else:
                tensor = torch.from_numpy(values).long() if dtype == "I64" else cut.bfloat16()
            tensors[".".join(words)] = tensor
            start += len(z)
    return tensors


def load(folder: Path, tensors: Tensors, dtype: torch.dtype, draft: Json | None) -> transformers.PreTrainedModel:
    """Fails unless transformers finds all its weights, and uses all but those of the draft head."""
    tensors = dict(tensors)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        tensors[name] = convert_moe_packed_tensors(tensors.pop(name + "_blocks"), tensors.pop(name + "_scales"))
    for name in [name for name in tensors if tensors[name].dtype == torch.float8_e8m0fnu]:
        weight = name.removesuffix("scale") + "weight"
        tensors[weight] = Fp8Dequantize(None)._dequantize_one(tensors[weight], tensors.pop(name)).bfloat16()
    if draft:
        tensors = {name: tensor for name, tensor in tensors.items() if not is_of_head(name, draft)}
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    model, report = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def draft_logits(folder: Path, tensors: Tensors, draft: Json, ids: torch.Tensor) -> torch.Tensor:
    """The head's layers run in place of the model's last ones, on an input that is joined as in `MtpLayer`."""
    model = load(folder, tensors, torch.float32, draft)
    outputs: list[torch.Tensor] = []
    model.get_decoder().layers[-1].register_forward_hook(lambda _, __, output: outputs.append(output))
    hidden = model.get_decoder()(ids, use_cache=False).last_hidden_state
    hidden = outputs[0] if "join_streams" in draft else hidden
    swapped = tensors | {draft["model_norm"]: tensors[draft["norm"]]}
    for layer, head in copies(draft).items():
        swapped |= {name.replace(head, layer): tensor for name, tensor in tensors.items() if name.startswith(head)}
    swapped = {name: swapped[name] for name in tensors}
    model = load(folder, swapped, torch.float32, draft)
    decoder, parts = model.get_decoder(), []
    for role, x in [("embedding_norm", model.get_input_embeddings()(ids.roll(-1))), ("hidden_norm", hidden)]:
        norm = copy.deepcopy(getattr(decoder, draft["model_norm"].split(".")[-2]))
        norm.weight.copy_(tensors[draft[role]])
        parts.append(norm(x))
    join = tensors[draft["join"]].float().T
    if "join_streams" in draft:
        joined = (parts[0] @ join)[:, :, None] + parts[1] @ tensors[draft["join_streams"]].float().T
    else:
        joined = torch.cat(parts, dim=-1) @ join
    if draft.get("one_stream"):
        # A lone stream that is read, written and kept with weights of 1 is a plain residual.
        joined, last = joined[:, :, None], decoder.layers[-1]
        last.attn_hc.forward = last.ffn_hc.forward = lambda x: (torch.ones(1), torch.ones(1, 1), x[:, :, 0])
    decoder.layers[-len(draft["layers"])].register_forward_pre_hook(lambda _, args: (joined, *args[1:]))
    return model(ids, use_cache=False).logits[0, POSITIONS]


def record(name: str, scratch: Path, keep: Path) -> None:
    recipe = json.loads((HERE / name / "recipe.json").read_text())
    config, draft = recipe["config"], recipe.get("draft")
    (scratch / "config.json").write_text(json.dumps(config | recipe.get("for_transformers", {})))
    patterns = as_patterns(list_tensors(recipe, scratch))
    tensors = draw(patterns)
    keep.mkdir(parents=True, exist_ok=True)
    (keep / "config.json").write_text(json.dumps(config))
    save_file(tensors, keep / "model.safetensors")

    ids = (torch.arange(TOKENS) ** 2 * 7 + torch.arange(TOKENS) // 3 + 5)[None] % 61
    logits, in_bf16 = (
        load(scratch, tensors, dtype, draft)(ids, use_cache=False).logits[0, POSITIONS].float()
        for dtype in [torch.float32, torch.bfloat16]
    )
    recorded = {
        "tokens": ids[0].tolist(),
        "positions": POSITIONS,
        "bf16_errors": [round(error, 5) for error in ((in_bf16 - logits).norm(dim=1) / logits.norm(dim=1)).tolist()],
        "tensors": [[pattern, *kind] for pattern, kind in patterns],
    }
    if recipe.get("gguf"):
        recorded["gguf"] = describe_gguf(config, tensors, scratch / "conversion", keep / "converted.gguf")
    rows = [logits, draft_logits(scratch, tensors, draft, ids)] if draft else [logits]
    (HERE / name / "logits.f32").write_bytes(torch.cat(rows).numpy().astype("<f4").tobytes())
    (HERE / name / "recorded.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(path.parent.name for path in HERE.glob("*/recipe.json")))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave each checkpoint there, for `sinter compare`")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    for name in args.names:
        with tempfile.TemporaryDirectory() as scratch:
            record(name, Path(scratch), (args.keep or Path(scratch)) / name)


if __name__ == "__main__":
    main()
