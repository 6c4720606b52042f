"""Completes the draft heads of the bf16 goldens, and records what transformers drafts with them.

It needs torch, transformers and ../shared. To keep the repository small, a head's layer is not stored: each of its
tensors is that of the model's last layer with its elements in reverse order. Where the golden's stub has a tensor, that
one counts.
"""

import json
import sys
from pathlib import Path

import torch  # type: ignore[import-not-found]
from safetensors.torch import load_file, save_file  # type: ignore[import-not-found]
from transformers import AutoModelForImageTextToText  # type: ignore[import-not-found]
from transformers.modeling_layers import MtpModel  # type: ignore[import-not-found]

GOLDEN = Path(__file__).resolve().parent
sys.path.append(str(GOLDEN.parents[2] / "shared/golden/make"))
from weights import random_tensor  # type: ignore[import-not-found]

DEPTH = 4
LAYER = "mtp_block."
STORED_NAMES = {
    LAYER: "mtp.layers.0.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "e_proj.": "mtp.fc_embedding.",
    "h_proj.": "mtp.fc_hidden.",
    "post_norm.": "mtp.norm.",
    "hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
}


def fill(head: torch.nn.Module, last_layer: torch.nn.Module, folder: Path) -> dict[str, torch.Tensor]:
    """Gives the head its weights, and returns those that must be stored."""
    known = {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}
    drawn = {}
    for name, tensor in head.state_dict().items():
        prefix = next(prefix for prefix in STORED_NAMES if name.startswith(prefix))
        rest = name.removeprefix(prefix)
        stored = STORED_NAMES[prefix] + rest
        if stored in known:
            tensor.copy_(known[stored])
        elif prefix == LAYER:
            tensor.copy_(last_layer.state_dict()[rest].flatten().flip(0).view_as(tensor))
        else:
            drawn[stored] = random_tensor(stored, tensor.shape, 1).bfloat16()
            tensor.copy_(drawn[stored])
    return drawn


def draft(folder: Path, dtype: torch.dtype, tokens: list[int]) -> dict[str, torch.Tensor]:
    """Adds the likeliest drafts to `tokens`, where it does not have them yet."""
    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    decoder = model.get_decoder()
    decoder.config.num_mtp_layers, decoder.config.mtp_layer_types = 1, decoder.config.layer_types[-1:]
    drafter = MtpModel(model, 1).eval()
    drafter.layers.to(dtype)
    head = drafter.layers[0]
    tensors = fill(head, decoder.layers[-1], folder)

    has_streams = hasattr(decoder, "hyper_connection_mixer")
    if has_streams:
        head.hnorm.group_size = None  # One rms over all streams, as the model file has it.
    hiddens: list[torch.Tensor] = []
    for source in (decoder.layers[-1], head.mtp_block) if has_streams else (decoder.norm, head.post_norm):
        source.register_forward_hook(lambda _module, _inputs, output: hiddens.append(output))

    prompt_length = len(read_prompt(folder))
    model(torch.tensor([tokens[: prompt_length - 1]]), use_cache=False)
    hidden, rows = hiddens.pop(), []
    for length in range(prompt_length, prompt_length + DEPTH):
        positions = torch.arange(length - 1)[None]
        output = drafter.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([tokens[1:length]]))
        rows.append(model.lm_head(output)[0, -1].float())
        if len(tokens) == length:
            tokens.append(int(rows[-1].argmax()))
        hidden = torch.cat([hidden, hiddens.pop()[:, -1:]], dim=1)
    return tensors | {"logits": torch.stack(rows)}


def read_prompt(folder: Path) -> list[int]:
    return list(json.loads((folder / "expected.json").read_text())["input_ids"])


def record(folder: Path) -> dict[str, torch.Tensor]:
    """The logits of each draft after the golden's prompt, and how far transformers in bf16 is from them."""
    tokens = read_prompt(folder)
    tensors, in_bf16 = draft(folder, torch.float32, tokens), draft(folder, torch.bfloat16, tokens)["logits"]
    logits = tensors["logits"]
    return tensors | {"bf16_errors": (in_bf16 - logits).norm(dim=-1) / logits.norm(dim=-1)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for golden in ("flash-next-bf16", "qwen3.6-bf16"):
        save_file(record(GOLDEN / golden), GOLDEN / "draft-heads" / f"{golden}.safetensors")
