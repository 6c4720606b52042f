"""Compares a server's log-probabilities with those recorded from transformers."""

from statistics import mean

from server import Json, Server

MEAN_ERROR = 0.05
WORST_ERROR = 0.5
# Where the two likeliest tokens are closer than this, rounding may swap them.
DECISIVE_MARGIN = 0.25

# The log-probabilities at one position, by the server's spelling of each token.
Scores = dict[str, float]


def complete(server: Server, prompt: list[int], **settings: object) -> Json:
    body = {"prompt": prompt, "temperature": 0, "logprobs": 20, "ignore_eos": True, **settings}
    logprobs: Json = server.post("/v1/completions", body)["choices"][0]["logprobs"]
    return logprobs


def spellings(server: Server, case: Json) -> dict[int, str]:
    ids = sorted({token for row in case["top5_ids"] for token in row})
    spelled = complete(server, ids, echo=True, max_tokens=0, logprobs=0)["tokens"]
    return dict(zip(ids, spelled, strict=True))


def by_prefill(server: Server, case: Json) -> list[Scores]:
    echoed = complete(server, case["prompt_ids"] + case["greedy_ids"], echo=True, max_tokens=0)
    scores: list[Scores] = echoed["top_logprobs"][len(case["prompt_ids"]) :]
    return scores


def by_decoding(server: Server, case: Json, spelling: dict[int, str]) -> list[Scores]:
    """Wherever the server leaves the reference, it starts again from the reference's token."""
    reference = case["greedy_ids"]
    scores: list[Scores] = []
    while (done := len(scores)) < len(reference):
        prompt = case["prompt_ids"] + reference[:done]
        reply = complete(server, prompt, max_tokens=len(reference) - done)
        steps = zip(reply["tokens"], reply["top_logprobs"], reference[done:], strict=True)
        for token, top, expected in steps:
            scores.append(top)
            if token != spelling[expected]:
                break
    return scores


def assert_matches(name: str, case: Json, scores: list[Scores], spelling: dict[int, str]) -> None:
    errors = []
    rows = zip(scores, case["top5_ids"], case["top5_logprobs"], case["top2_margins"], strict=True)
    for position, (found, ids, logprobs, margin) in enumerate(rows):
        where = f"{name}, position {position}"
        for token, expected in zip(ids, logprobs, strict=True):
            assert spelling[token] in found, f"{where}: token {token} is not in the top 20"
            errors.append(abs(found[spelling[token]] - expected))
        best = max(found, key=found.__getitem__)
        assert margin <= DECISIVE_MARGIN or best == spelling[ids[0]], f"{where}: chose {best!r}"
    summary = f"{name}: mean error {mean(errors):.5f}, worst {max(errors):.5f}"
    print(summary, flush=True)
    assert mean(errors) < MEAN_ERROR and max(errors) <= WORST_ERROR, summary


def check_logprobs(server: Server, name: str, case: Json) -> None:
    spelling = spellings(server, case)
    assert_matches(f"{name}, prefill", case, by_prefill(server, case), spelling)
    assert_matches(f"{name}, decoding", case, by_decoding(server, case, spelling), spelling)
