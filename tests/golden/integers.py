"""Packs small integer matrices with each format's own code, beside the same weights in f16.

Needs auto-gptq 0.7.1, autoawq 0.2.7 and compressed-tensors 0.21, but none of their kernels. Scales have three bits of
mantissa, so that every weight is exact in f16. `integers/model.ron` names the modules.
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from safetensors.torch import save_file

OUT = Path(__file__).parent / "integers"
COLS = 64
Tensors = dict[str, torch.Tensor]


def load(package: str, path: str) -> ModuleType:
    """Runs one file of a package, whose `__init__` would import whole model families."""
    found = importlib.util.find_spec(package)
    assert found and found.origin
    spec = importlib.util.spec_from_file_location(path, Path(found.origin).parent / path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Matrix:
    def __init__(self, rows: int, bits: int, group: int, scattered: bool = False, symmetric: bool = False) -> None:
        self.rows, self.bits, self.group, self.symmetric = rows, bits, group, symmetric
        self.codes = torch.randint(0, 2**bits, (rows, COLS))
        # AutoGPTQ's packer damages the rest of a word that has a zero point of 0.
        self.zeros = torch.randint(1, 2**bits, (rows, COLS // group))
        if symmetric:
            self.zeros[:] = 2 ** (bits - 1)
        self.scales = torch.randint(4, 8, self.zeros.shape) / 2.0 ** (bits + 4)
        self.groups = ((torch.randperm(COLS) if scattered else torch.arange(COLS)) // group).int()
        self.linear = torch.nn.Linear(COLS, rows, bias=False)
        self.linear.weight.data = (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups]


def gptq(m: Matrix) -> Tensors:
    layer = load("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear(m.bits, m.group, COLS, m.rows, False)
    layer.pack(m.linear, m.scales, m.zeros.float(), m.groups)
    return {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales.half(), "g_idx": layer.g_idx}


def awq(m: Matrix) -> Tensors:
    helpers = SimpleNamespace(try_import=lambda _: (None, ""), get_best_device=lambda: "cpu", dequantize_gemm=None)
    for name in ["module", "utils", "packing_utils"]:
        sys.modules[f"awq.utils.{name}"] = helpers  # type: ignore[assignment]
    packer = load("awq", "modules/linear/gemm.py").WQLinear_GEMM
    layer = packer.from_linear(m.linear, 4, m.group, scales=m.scales.T.contiguous(), zeros=m.zeros.T.contiguous())
    return {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales}


def compressed(m: Matrix) -> Tensors:
    pack = load("compressed_tensors", "compressors/pack_quantized/helpers.py").pack_to_int32
    codes, zeros = ((values - 2 ** (m.bits - 1)).to(torch.int8) for values in (m.codes, m.zeros))
    tensors = {"weight_packed": pack(codes, m.bits), "weight_scale": m.scales.bfloat16()}
    tensors["weight_shape"] = torch.tensor(m.codes.shape)
    return tensors if m.symmetric else tensors | {"weight_zero_point": pack(zeros, m.bits, packed_dim=0)}


def main() -> None:
    torch.manual_seed(0)
    modules = {
        "awq": (awq, Matrix(64, 4, 32)),
        "gptq4": (gptq, Matrix(32, 4, 32)),
        "gptq8": (gptq, Matrix(32, 8, 64)),
        "ordered4": (gptq, Matrix(64, 4, 32, scattered=True)),
        "ordered8": (gptq, Matrix(32, 8, 32, scattered=True)),
        "int4": (compressed, Matrix(16, 4, 32, symmetric=True)),
        "int8": (compressed, Matrix(16, 8, 64, symmetric=True)),
        "zeros4": (compressed, Matrix(20, 4, 32)),
        "zeros8": (compressed, Matrix(18, 8, 32)),
    }
    for expert in range(3):
        modules[f"{expert}.up"] = (gptq, Matrix(64, 4, 32, scattered=True))
        modules[f"{expert}.down"] = (gptq, Matrix(32, 4, 32, scattered=True))
    packed = {f"{name}.{key}": t.contiguous() for name, (pack, m) in modules.items() for key, t in pack(m).items()}
    plain = {f"{name}.weight": m.linear.weight.data.half() for name, (_, m) in modules.items()}
    save_file(packed, OUT / "packed.safetensors")
    save_file(plain, OUT / "plain.safetensors")


if __name__ == "__main__":
    main()
