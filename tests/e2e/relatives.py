"""Records tests/golden/relatives: tiny random models as transformers and compressed-tensors write and run them.

It needs torch, transformers and compressed-tensors.
"""

import json
import shutil
import string
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from compressed_tensors import compressors, quantization  # type: ignore[import-not-found]
from safetensors.torch import load_file, save_file  # type: ignore[import-not-found]

OUT = Path(__file__).resolve().parent.parent / "golden" / "relatives"
PROMPT_TOKENS, REPLY_TOKENS = 40, 6
SIZES = {
    "vocab_size": 48,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "eos_token_id": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
STREAMS = {"hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 8, "indexer_head_dim": 16, "indexer_budget": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TABLE = {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 1, "ngram_vocab_size_base": 50}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_5": ("qwen3_5_text", {"intermediate_size": 96, "tie_word_embeddings": True}),
    "qwen3_5-mxfp4": ("qwen3_5_text", {"intermediate_size": 96}),
    "qwen4": ("qwen4_text", STREAMS | {"intermediate_size": 32}),
    "qwen4_moe": (
        "qwen4_moe_text",
        STREAMS | EXPERTS | TABLE | {"shared_expert_intermediate_size": 16, "split_ngram_parts": 2},
    ),
}


def build(model_type: str, sizes: dict[str, Any]) -> transformers.PreTrainedModel:
    """In float32, with weights that bfloat16 holds exactly and that make every branch matter."""
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
        centre = 1.0 if name.endswith("linear_attn.norm.weight") else -2.0 if name.endswith("A_log") else 0.0
        weight.copy_((centre + spread * torch.randn_like(weight)).bfloat16())
    return model


def compress(model: transformers.PreTrainedModel, folder: Path) -> None:
    """Stores the projections as MXFP4, and leaves in `model` what the library decodes them to."""
    scheme = quantization.preset_name_to_scheme("MXFP4A16", ["re:.*_proj$"])
    tensors = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            weight = module.weight.bfloat16()
            groups = weight.unflatten(1, (-1, 32))
            scale, _ = quantization.utils.calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            packed = compressors.MXFP4PackedCompressor.compress({"weight": weight, "weight_scale": scale}, scheme)
            module.weight.copy_(compressors.MXFP4PackedCompressor.decompress(packed, scheme)["weight"])
            stored = next(key for key in tensors if key.endswith(name.removeprefix("model") + ".weight"))
            del tensors[stored]
            tensors |= {stored.removesuffix("weight") + suffix: tensor for suffix, tensor in packed.items()}
    save_file(tensors, folder / "model.safetensors")
    declared = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format="mxfp4-pack-quantized")
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config["quantization_config"] = declared.model_dump(mode="json")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def record(model: transformers.PreTrainedModel, folder: Path) -> None:
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))
    for _ in range(REPLY_TOKENS):
        logits = model(tokens, use_cache=False).logits[0]
        tokens = torch.cat([tokens, logits[-1].argmax().view(1, 1)], dim=1)
    error = model.bfloat16()(tokens[:, :-1], use_cache=False).logits[0].float() - logits
    yardstick = {
        "rel_l2": float(error.norm() / logits.norm()),
        "worst_position_rel_l2": float((error.norm(dim=1) / logits.norm(dim=1)).max()),
    }
    ids = {"input_ids": tokens[0, :PROMPT_TOKENS].tolist(), "greedy_ids": tokens[0, PROMPT_TOKENS:].tolist()}
    expected = {"transformers": transformers.__version__, **ids, "bf16_vs_f32": yardstick}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")
    tensors = {"logits": logits[:PROMPT_TOKENS].clone(), "greedy_logits": logits[PROMPT_TOKENS - 1 :].clone()}
    save_file(tensors, folder / "expected.safetensors")


def write_tokenizer(folder: Path) -> None:
    """A token for each character, which is enough to serve the model."""
    pieces = ["_", "\n", *string.ascii_lowercase, *string.digits, *" .,:;?!-()"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = {"type": "BPE", "unk_token": "_", "vocab": vocabulary, "merges": []}
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
    tokenizer = {"normalizer": {"type": "Lowercase"}, "model": model, "decoder": {"type": "Fuse"}}
    for name, content in [("tokenizer.json", tokenizer), ("tokenizer_config.json", {"chat_template": template})]:
        (folder / name).write_text(json.dumps(content) + "\n", encoding="utf-8")


def main() -> None:
    torch.set_grad_enabled(False)
    for name, (model_type, sizes) in MODELS.items():
        torch.manual_seed(0)
        folder, model = OUT / name, build(model_type, sizes)
        shutil.rmtree(folder, ignore_errors=True)
        state = {key: t.bfloat16() if t.is_floating_point() else t for key, t in model.state_dict().items()}
        state = {key: t for key, t in state.items() if key != "lm_head.weight" or not sizes.get("tie_word_embeddings")}
        model.save_pretrained(folder, state_dict=state)
        if name.endswith("mxfp4"):
            compress(model, folder)
        if name == "qwen3_5":
            write_tokenizer(folder)
        record(model, folder)


if __name__ == "__main__":
    main()
