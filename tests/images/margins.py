"""Nudges routers and indexers until no top-k choice on some prompts is a near tie, which bfloat16 would flip."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers.models.qwen4_exp import modeling_qwen4_exp

MARGIN = 0.2
MAX_STEPS = 3000

Call = tuple[tuple[Any, ...], dict[str, Any]]
Inputs = dict[str, Tensor]
# The margin of each choice, as a function of the matrix that decides it.
Gaps = Callable[[Tensor], Tensor]


def gap_after(scores: Tensor, k: int) -> Tensor:
    """The distance from the k-th score to the next, in the rows that have a next."""
    top = scores.topk(min(k + 1, scores.shape[-1])).values
    top = top[top[:, -1].isfinite()]
    return top[:, k - 1] - top[:, k] if top.shape[-1] > k else top[:0, 0]


def calls_of(module: nn.Module, model: nn.Module, prompts: list[Inputs]) -> list[Call]:
    calls: list[Call] = []
    with module.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True):
        for inputs in prompts:
            model(**inputs, use_cache=False)
    return calls


def router_gaps(top_k: int, calls: list[Call]) -> Gaps:
    rows = torch.cat([args[0] for args, _ in calls])
    return lambda weight: gap_after(rows @ weight.T, top_k)


def indexer_gaps(indexer: nn.Module, calls: list[Call]) -> Gaps:
    block_tokens, budget = vars(indexer)["compress_ratio"], vars(indexer)["token_budget"]

    def of_call(weight: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        with (
            patch.object(modeling_qwen4_exp, "select_compression_indices", lambda scores, *_, **__: scores),
            # The same values, with a gradient that can part two blocks that both score zero.
            patch.object(Tensor, "relu", lambda x: x.clamp_min(0) + 0.2 * (x - x.detach())),
        ):
            scores = functional_call(indexer, {"index_qk_proj.weight": weight}, args, kwargs)[0]
        complete = (torch.arange(scores.shape[0])[:, None] + 1) // block_tokens
        scores = scores.masked_fill(torch.arange(scores.shape[1]) >= complete, -torch.inf)
        return gap_after(scores, budget // block_tokens)

    return lambda weight: torch.cat([of_call(weight, *call) for call in calls])


def choices(model: nn.Module, prompts: list[Inputs]) -> Iterator[tuple[str, Gaps]]:
    """Lazily and in order, so that each sees the nudges before it."""
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            yield f"{name}.index_qk_proj.weight", indexer_gaps(module, calls_of(module, model, prompts))
        elif name.endswith(".mlp.gate"):
            yield f"{name}.weight", router_gaps(vars(module)["top_k"], calls_of(module, model, prompts))


def nudge(model: nn.Module, prompts: list[Inputs]) -> dict[str, Tensor]:
    """Changes the model, and returns the changed matrices in bfloat16."""
    nudged = {}
    for name, gaps_of in choices(model, prompts):
        weight = model.get_parameter(name).clone().requires_grad_()
        optimizer = torch.optim.Adam([weight], lr=0.01 * float(weight.detach().std()))
        for _ in range(MAX_STEPS):
            nudged[name] = weight.detach().bfloat16()
            gaps = gaps_of(nudged[name].float() + (weight - weight.detach()))
            if bool((gaps >= MARGIN).all()):
                break
            optimizer.zero_grad()
            torch.autograd.backward((1.2 * MARGIN - gaps).relu().sum())
            optimizer.step()
        else:
            raise RuntimeError(f"{name} still has a near tie")
        model.get_parameter(name).copy_(nudged[name])
    return nudged
