"""Records the cases of tests/golden/images on the golden models' weights. It needs torch, transformers and Pillow."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from margins import Inputs, nudge

GOLDEN = Path(__file__).resolve().parent.parent / "golden"
OUT = GOLDEN / "images"
SHARED = GOLDEN.parents[2] / "shared/golden"
PLACEHOLDER = "<|image_pad|>"
REPLY = "There is a red"


@dataclass(frozen=True)
class Case:
    name: str
    # Of one user message. A part that ends in .png is an image.
    parts: list[str]

    def images(self) -> list[str]:
        return [part for part in self.parts if part.endswith(".png")]

    def messages(self) -> list[dict[str, Any]]:
        parts = [{"type": "image"} if part in self.images() else {"type": "text", "text": part} for part in self.parts]
        return [{"role": "user", "content": parts}]


CASES = {
    "qwen3.6-bf16": [Case("qwen3.6", ["What is in ", "image.png", " this picture?"])],
    "flash-next-bf16": [
        Case("two-images", ["tall.png", " and ", "image.png", "What is in the picture?"]),
        Case("resized", ["odd.png", "tiny.png", "What is this?"]),
    ],
}


def draw(name: str, height: int, width: int) -> None:
    """Gradients with hard edges, at which a bicubic filter overshoots."""
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    channels = [(x // 9 + y // 13) % 2 * 255, (x * 3 + y // 11 * 70) % 256, y * 255 // height]
    Image.fromarray(torch.stack(channels, dim=-1).to(torch.uint8).numpy()).save(OUT / name, optimize=True)


def process(folder: Path, names: list[str]) -> Inputs:
    processor: Any = Qwen2VLImageProcessorPil.from_pretrained(folder)
    return dict(processor(images=[Image.open(OUT / name) for name in names], return_tensors="pt"))


def inputs_of(folder: Path, case: Case) -> tuple[Inputs, int]:
    """The prompt followed by the reply, and the prompt's length."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    pieces = tokenizer.apply_chat_template(case.messages(), tokenize=False, add_generation_prompt=True)
    first, *rest = pieces.split(PLACEHOLDER)
    images = process(folder, case.images())
    runs = [PLACEHOLDER * (int(grid.prod()) // 4) for grid in images["image_grid_thw"]]
    prompt = tokenizer.encode(first + "".join(run + text for run, text in zip(runs, rest, strict=True)))
    ids = torch.tensor([prompt + tokenizer.encode(REPLY)])
    kinds = (ids == tokenizer.convert_tokens_to_ids(PLACEHOLDER)).int()
    return {"input_ids": ids, "mm_token_type_ids": kinds, **images}, len(prompt)


def load(folder: Path, dtype: torch.dtype) -> nn.Module:
    model: nn.Module = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    return model.eval().requires_grad_(False)


def features(tower: nn.Module, inputs: Inputs) -> Tensor:
    embeds: Tensor = tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    return embeds


def record(name: str, cases: list[Case]) -> None:
    folder = GOLDEN / name
    model, half = load(folder, torch.float32), load(folder, torch.bfloat16)
    prompts = [inputs_of(folder, case) for case in cases]
    nudged = nudge(model, [inputs for inputs, _ in prompts])
    half.load_state_dict(nudged, strict=False)
    save_file(nudged, OUT / f"{name}.nudged.safetensors")
    for case, (inputs, length) in zip(cases, prompts, strict=True):
        logits = model(**inputs, use_cache=False).logits[0, :-1]
        error = half(**inputs, use_cache=False).logits[0, :-1].float() - logits
        tensors = {"logits": logits, "image_embeds": features(model.get_submodule("model.visual"), inputs)}
        if case.name == "resized":
            # The first frame of each channel, as bytes.
            frames = inputs["pixel_values"].reshape(-1, 3, 2, 256)[:, :, 0]
            tensors["patch_levels"] = (frames * 127.5 + 127.5).round().to(torch.uint8)
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, OUT / f"{case.name}.safetensors")
        ids = inputs["input_ids"][0].tolist()
        summary = {
            "transformers": transformers.__version__,
            "messages": case.messages(),
            "images": case.images(),
            "input_ids": ids[:length],
            "reply_ids": ids[length:],
            "bf16_vs_f32": {
                "rel_l2": round(float(error.norm() / logits.norm()), 5),
                "worst_position_rel_l2": round(float((error.norm(dim=-1) / logits.norm(dim=-1)).max()), 5),
            },
        }
        (OUT / f"{case.name}.json").write_text(json.dumps(summary) + "\n")


def record_channels_last(folder: Path) -> None:
    """The features of an MLX checkpoint, whose tower has other names and whose first matrix has another order."""
    stored = {key: tensor for file in folder.glob("model*.safetensors") for key, tensor in load_file(file).items()}
    prefix = "vision_tower."
    state = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
    for module in [key.removesuffix(".scales") for key in state if key.endswith(".scales")]:
        scales, biases = (state.pop(f"{module}.{part}").float()[..., None] for part in ("scales", "biases"))
        codes = state[f"{module}.weight"].view(torch.int32)[..., None] >> 4 * torch.arange(8) & 15
        state[f"{module}.weight"] = (codes.reshape(*scales.shape[:2], -1) * scales + biases).flatten(1)
    state["patch_embed.proj.weight"] = state["patch_embed.proj.weight"].permute(0, 4, 1, 2, 3)
    config = transformers.AutoConfig.from_pretrained(folder).vision_config
    tower = type(load(GOLDEN / "flash-next-bf16", torch.float32).get_submodule("model.visual"))(config).requires_grad_(
        False
    )
    tower.load_state_dict(state)
    save_file({"image_embeds": features(tower, process(folder, ["image.png"]))}, OUT / "channels-last.safetensors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    draw("tall.png", 128, 64)
    draw("odd.png", 75, 141)
    draw("tiny.png", 31, 22)
    for model_name, model_cases in CASES.items():
        record(model_name, model_cases)
    record_channels_last(SHARED / "flash-next-mlx4")
