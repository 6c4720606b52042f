"""Batches, samples, text constraints, stored responses and fill-in-the-middle through the `openai` client."""

import re

import openai

from logprobs import WORST_ERROR
from openai_chat import connect
from server import Json, Server

QUESTION = [{"role": "user", "content": "What is 12 plus 30?"}]


def check_scored_batch(server: Server, cases: list[Json]) -> None:
    """Sends the request with which lm-eval scores answers, and holds the scores to those of transformers."""
    prompts = [case["prompt_ids"] + case["greedy_ids"] for case in cases]
    reply = connect(server).completions.create(
        model="any", prompt=prompts, temperature=0, max_tokens=1, logprobs=1, seed=1234, echo=True
    )
    assert [choice.index for choice in reply.choices] == list(range(len(cases)))
    for case, choice in zip(cases, reply.choices, strict=True):
        assert choice.logprobs and choice.logprobs.token_logprobs
        scores = choice.logprobs.token_logprobs[len(case["prompt_ids"]) : -1]
        errors = [abs(score - best[0]) for score, best in zip(scores, case["top5_logprobs"], strict=True)]
        assert max(errors) <= WORST_ERROR, errors


def check_samples_and_constraints(server: Server) -> None:
    create = connect(server).chat.completions.create
    settings: Json = {"model": "any", "messages": QUESTION, "max_tokens": 8}
    samples = create(**settings, n=3, temperature=2, seed=1).choices
    assert [sample.index for sample in samples] == [0, 1, 2], samples
    assert len({sample.message.content for sample in samples}) > 1, samples
    for constraint, expected in [
        ({"guided_regex": r"\d{2}!"}, r"\d{2}!"),
        ({"structured_outputs": {"choice": ["red", "green"]}}, "red|green"),
        ({"grammar": 'root ::= "=" [0-9] [0-9]'}, r"=\d\d"),
    ]:
        text = create(**settings, temperature=0, extra_body=constraint).choices[0].message.content
        assert re.fullmatch(expected, text or ""), (constraint, text)


def check_stored_response(server: Server) -> None:
    create = connect(server).responses.create
    settings: Json = {"model": "any", "temperature": 0, "max_output_tokens": 6}
    first = create(**settings, input="My name is Ada.")
    chained = create(**settings, input="What is my name?", previous_response_id=first.id)
    turns = [("user", "My name is Ada."), ("assistant", first.output_text), ("user", "What is my name?")]
    whole = create(**settings, input=[{"role": role, "content": text} for role, text in turns])
    assert chained.usage and whole.usage and chained.usage.input_tokens == whole.usage.input_tokens
    assert whole.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens - 1, whole.usage
    try:
        create(**settings, input="Hello", previous_response_id="resp_unknown")
    except openai.BadRequestError as error:
        assert error.code == "previous_response_not_found", error.message
    else:
        raise AssertionError("an unknown response was continued")


def check_infill(server: Server) -> None:
    """Both routes must complete the prompt that the model's own tokens spell, which leaves it in the cache."""
    create = connect(server).completions.create
    before, after = "def add(a, b):\n    return ", "\n\nprint(add(1, 2))\n"
    settings: Json = {"model": "any", "temperature": 0, "max_tokens": 4}
    spelled = create(prompt=f"<fim_prefix>{before}<fim_suffix>{after}<fim_middle>", **settings)
    gap = create(prompt=before, suffix=after, **settings)
    filled = server.post("/infill", {"input_prefix": before, "input_suffix": after} | settings)
    assert spelled.usage and gap.usage and gap.usage.prompt_tokens == spelled.usage.prompt_tokens, gap.usage
    assert filled["tokens_cached"] == spelled.usage.prompt_tokens - 1, filled
    assert filled["content"] == gap.choices[0].text and gap.choices[0].text, (filled, gap)
    print(f"infill: {filled['content']!r}", flush=True)
