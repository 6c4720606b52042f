"""Runs a checkpoint in transformers, in float32, and records what goes into and comes out of each module.

`sinter compare` runs this as: record.py FOLDER OUT.safetensors TOKENS
A recorded tensor is named `MODULE/in` or `MODULE/out`, and has a row for each token.
"""

import functools
import re
import sys
from collections.abc import Callable

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import WeightRenaming

# Special tokens, such as those that stand for images, come after the ordinary ones.
ORDINARY_TOKENS = 30_000


def load(folder: str) -> transformers.PreTrainedModel:
    is_text = type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    model, report = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:
        sys.exit(f"transformers would make up {len(missing)} weights that it does not find, such as {min(missing)}")
    return model.eval()


def names_of(model: torch.nn.Module, module: str) -> set[str]:
    """The module's names in transformers and in the checkpoint, without an export's prefixes."""
    stored = module + ".weight"
    for change in reversed(getattr(model, "_weight_conversions", None) or []):
        if isinstance(change, WeightRenaming):
            stored = change.reverse_transform().rename_source_key(stored)[0]
    return {re.sub(r"^((model|language_model|backbone)\.)+", "", n) for n in [module, stored.removesuffix(".weight")]}


class Recorder:
    def __init__(self, model: torch.nn.Module, tokens: int) -> None:
        self.tokens = tokens
        self.rows: dict[str, torch.Tensor] = {}
        self.names = {module: names_of(model, name) for name, module in model.named_modules() if name}
        for module in self.names:
            module.register_forward_hook(self.after_module, with_kwargs=True)
        # Attention is a function of the model's source file, so no hook sees its operands.
        for source in {sys.modules[type(module).__module__] for module in self.names}:
            if attend := vars(source).get("eager_attention_forward"):
                vars(source)["eager_attention_forward"] = functools.partial(self.attend, attend)

    def keep(self, name: str, value: object) -> None:
        value = value[0] if isinstance(value, tuple) and value else value
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return
        if value.shape[:1] == (self.tokens,) or value.shape[:2] == (1, self.tokens):
            self.rows[name] = value.float().reshape(self.tokens, -1).clone(memory_format=torch.contiguous_format)

    def after_module(self, module: torch.nn.Module, args: tuple[object, ...], _: object, output: object) -> None:
        for name in self.names[module]:
            if isinstance(module, torch.nn.Linear):
                self.keep(f"{name}/in", args)
            self.keep(f"{name}/out", output)

    def attend(
        self, attend: Callable[..., object], module: torch.nn.Module, *args: torch.Tensor, **kwargs: object
    ) -> object:
        for name in self.names[module]:
            for operand, heads in zip(["query", "key"], args, strict=False):
                self.keep(f"{name}.{operand}/out", heads.transpose(1, 2))
        return attend(module, *args, **kwargs)


def main(folder: str, out: str, tokens: int) -> None:
    transformers.logging.disable_progress_bar()
    model = load(folder)
    vocabulary = min(model.get_input_embeddings().num_embeddings, ORDINARY_TOKENS)
    ids = (torch.arange(1, tokens + 1) * 7919 + 11) % vocabulary
    recorder = Recorder(model, tokens)
    with torch.no_grad():
        recorder.keep("logits/out", model(ids[None], use_cache=False).logits)
    save_file(recorder.rows | {"tokens": ids}, out)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
