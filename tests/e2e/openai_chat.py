"""Chats through the official `openai` client."""

from itertools import takewhile

import openai

from logprobs import DECISIVE_MARGIN
from server import PATIENCE_SECONDS, Json, Server


def connect(server: Server) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="unused",
        max_retries=0,
        timeout=PATIENCE_SECONDS,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def check_chat(server: Server, name: str, case: Json) -> None:
    client = connect(server)
    (model,) = client.models.list().data
    # Up to the first near tie, any sound engine writes the reference's text.
    decisive = len(list(takewhile(lambda margin: margin > DECISIVE_MARGIN, case["top2_margins"])))
    length = len(case["greedy_ids"])
    settings: Json = {"model": model.id, "messages": case["messages"], "temperature": 0}

    whole = client.chat.completions.create(**settings, max_tokens=length, logprobs=True)
    choice = whole.choices[0]
    assert whole.usage and whole.usage.prompt_tokens == len(case["prompt_ids"]), whole.usage
    assert choice.message.content and choice.logprobs and choice.logprobs.content, choice
    pieces = [bytes(token.bytes or []) for token in choice.logprobs.content]
    assert b"".join(pieces).decode(errors="replace").strip() == choice.message.content.strip()
    opening = b"".join(pieces[:decisive]).decode(errors="ignore")
    assert case["greedy_text"].startswith(opening), f"{name}: {choice.message.content!r}"

    *chunks, last = client.chat.completions.create(
        **settings, max_tokens=length, stream=True, stream_options={"include_usage": True}
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed.startswith(opening.strip()) and len(chunks) > 2, f"{name}: {streamed!r}"
    assert chunks[-1].choices[0].finish_reason in ("length", "stop")
    assert last.usage and last.usage.prompt_tokens_details, last
    cached = last.usage.prompt_tokens_details.cached_tokens
    assert cached == len(case["prompt_ids"]) - 1, f"{name}: the repeat reused {cached} tokens"
    print(f"{name}, chat: {streamed!r}", flush=True)


def check_refusal(server: Server) -> None:
    try:
        connect(server).chat.completions.create(
            model="any", messages=[{"role": "user", "content": "Hello"}], temperature=-1
        )
    except openai.BadRequestError as error:
        assert "temperature" in error.message, error.message
    else:
        raise AssertionError("a negative temperature was accepted")
