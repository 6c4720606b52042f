"""Runs 20-turn tool loops, with side requests in between, and counts what each turn computes again."""

import json

from server import Json, Server
from tiny_models import CALLING, FAMILIES, parse_arguments, serve_tiny

TURNS = 20
MOST_RECOMPUTED = 8
SYSTEM = "You work on a small Rust project, and read a file before you speak of it."


def ask(server: Server, messages: list[Json], **settings: object) -> tuple[Json, int, int]:
    """The message, the prompt's length, and how much of it was cached."""
    reply = server.post("/v1/chat/completions", CALLING | {"messages": messages, "seed": len(messages)} | settings)
    usage = reply["usage"]
    return reply["choices"][0]["message"], usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def check_loop(server: Server, name: str, echoes: bool) -> None:
    messages: list[Json] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Echo: {echoes}."}]
    lengths: list[int] = []
    recomputed: list[int] = []
    for turn in range(TURNS):
        message, length, cached = ask(server, messages)
        recomputed += [max(previous - cached, 0) for previous in lengths[-1:]]
        lengths.append(length)
        (call,) = message["tool_calls"]
        assert list(json.loads(call["function"]["arguments"])) == ["path", "line"], call
        if not echoes:
            message.pop("reasoning_content", None)
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": f"fn turn_{turn}() {{}}"}]
        for side in range(2):
            title = {"role": "user", "content": f"{turn}, {side}, {echoes}: give this chat a title. " * 3}
            server.post("/v1/chat/completions", {"messages": [title], "max_tokens": 2, "enable_thinking": False})
    assert max(recomputed) <= MOST_RECOMPUTED, f"{name}: the turns recomputed {recomputed}"
    print(f"{name}, echoing {echoes}: at most {max(recomputed)} tokens recomputed, of up to {lengths[-1]}", flush=True)

    # A template may now drop the loop's reasoning, which changes the prompt from the first reply on.
    _, _, cached = ask(server, [*messages, {"role": "user", "content": "Thanks."}], max_tokens=1)
    assert cached >= lengths[0] - MOST_RECOMPUTED, f"{name}: a new question resumed at {cached}"


def check_new_conversation(server: Server, name: str) -> None:
    """Another system text keeps the tools that precede it."""
    first, second = (
        ask(server, [{"role": "system", "content": text}, {"role": "user", "content": "Hi"}], max_tokens=1)
        for text in ("One set of rules. " * 4, "Another set of rules. " * 4)
    )
    assert second[2] > first[1] - 120, f"{name}: {second[2]} tokens of {second[1]} were cached"


def main() -> None:
    arguments = parse_arguments(__doc__)
    # On a GPU the pool is then so small that the side requests make it spill.
    flags = ["--max-context", "6400", "--num-tokens", "6400", "--prefix-cache-mib", "64"]
    for name in FAMILIES:
        with serve_tiny(arguments, name, flags) as server:
            check_new_conversation(server, name)
            for echoes in (True, False):
                check_loop(server, name, echoes)
            metrics = server.metrics()
            print(f"{name}: {metrics['sinter:pages_spilled']:.0f} pages spilled")
    print("passed")


if __name__ == "__main__":
    main()
