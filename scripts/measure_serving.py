#!/usr/bin/env python3
"""Times a running server over HTTP: streamed decoding, greedy and sampled, and a short turn on a long cached history.

Compare the greedy rate with the decode column of `sinter bench`, which takes the same prompts without HTTP.
"""

import argparse
import bisect
import http.client
import json
import os
import random
import statistics
import time
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

PROMPT_TOKENS = 128
DECODE_TOKENS = 256
SETTLING_TOKENS = 16
# Every vocabulary has at least this many ids.
BYTE_TOKENS = 256
RULES: dict[str, Json] = {
    "greedy": {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1},
    "sampled": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5, "repetition_penalty": 1.05},
}
WORDS = [
    "the",
    "of",
    "a",
    "file",
    "line",
    "test",
    "value",
    "returns",
    "error",
    "and",
    "is",
    "in",
    "with",
    "function",
    "path",
    "read",
    "not",
]


@dataclass(frozen=True)
class Client:
    address: str
    key: str

    def send(self, path: str, body: Json) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection(self.address)
        connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {self.key}"})
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"{path} answered {response.status}: {response.read().decode()}")
        return response

    def count(self, body: Json) -> int:
        return int(json.load(self.send("/tokenize", body))["count"])

    def stream(self, path: str, body: Json) -> Iterator[tuple[float, Json]]:
        """Each chunk, with the seconds since the request was made. The last holds the usage."""
        started = time.perf_counter()
        options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        for line in self.send(path, body | options):
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise SystemExit(f"{path} failed: {chunk['error']['message']}")
                yield time.perf_counter() - started, chunk

    def text_of(self, tokens: int) -> str:
        """Random words that take this many tokens, or up to a word more."""
        words = random.choices(WORDS, k=tokens)

        def count_of(length: int) -> int:
            return self.count({"prompt": " ".join(words[:length])})

        return " ".join(words[: bisect.bisect_left(range(tokens), tokens, key=count_of)])


def decode_rate(client: Client, rule: Json) -> float:
    body = rule | {"prompt": client.text_of(PROMPT_TOKENS), "max_tokens": DECODE_TOKENS}
    *chunks, (_, last) = client.stream("/v1/completions", body)
    # A chunk is one token, or several where a character spans them; the last has only the finish reason.
    times = [seconds for seconds, chunk in chunks if chunk["choices"][0]["text"]]
    if len(times) <= 2 * SETTLING_TOKENS:
        raise SystemExit("too few of the model's tokens print anything to time them")
    tokens: int = last["usage"]["completion_tokens"]
    return (tokens - 1 - SETTLING_TOKENS) / (times[-1] - times[SETTLING_TOKENS])


def turns(client: Client, cached_tokens: int, new_tokens: int, count: int) -> Iterator[tuple[float, int, int]]:
    """For each turn after the first: milliseconds until a reply of one token has ended, tokens cached and computed."""
    reply = {"role": "assistant", "content": "Go on."}
    messages = [{"role": "user", "content": client.text_of(cached_tokens)}]
    empty = {"role": "user", "content": ""}
    markup = client.count({"messages": [empty, reply, empty]}) - client.count({"messages": [empty]})
    for turn in range(count + 1):
        *_, (seconds, last) = client.stream("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
        cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
        if turn > 0:
            yield 1e3 * seconds, cached, last["usage"]["prompt_tokens"] - cached
        messages += [reply, {"role": "user", "content": client.text_of(max(new_tokens - markup, 1))}]


def resumed_turn(client: Client, tokens: int) -> tuple[float, int, int]:
    """The same conversation in every run: milliseconds until a reply of one token has ended, tokens cached, and all."""
    random.seed(tokens)
    messages = [{"role": "user", "content": client.text_of(tokens)}]
    *_, (seconds, last) = client.stream("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    return 1e3 * seconds, last["usage"]["prompt_tokens_details"]["cached_tokens"], last["usage"]["prompt_tokens"]


def output_rate(client: Client, clients: int, prompt_tokens: int, reply_tokens: int) -> float:
    """Tokens of output a second, from when all the clients send a prompt until the last has its reply."""

    def reply(_number: int) -> int:
        prompt = random.choices(range(BYTE_TOKENS), k=prompt_tokens)
        body = RULES["greedy"] | {"prompt": prompt, "max_tokens": reply_tokens}
        last = list(client.stream("/v1/completions", body))[-1][1]
        return int(last["usage"]["completion_tokens"])

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(reply, range(clients))) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:1919")
    parser.add_argument("--runs", type=int, default=5, help="each figure is the median of this many")
    parser.add_argument("--cached-tokens", type=int, default=32768)
    parser.add_argument("--new-tokens", type=int, default=128)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="only send one fixed prompt of --cached-tokens")
    mode.add_argument("--clients", type=int, help="only time this many at once, each with one prompt")
    parser.add_argument("--prompt-tokens", type=int, default=8192, help="for each of --clients")
    parser.add_argument("--reply-tokens", type=int, default=1024, help="for each of --clients")
    arguments = parser.parse_args()
    if any(type(count) is int and count < 1 for count in vars(arguments).values()):
        parser.error("the counts must be 1 or more")
    client = Client(urllib.parse.urlsplit(arguments.url).netloc, os.environ.get("SINTER_API_KEY", "unused"))

    if arguments.resume:
        print("{:.0f} ms, with {} of {} tokens cached".format(*resumed_turn(client, arguments.cached_tokens)))
        return
    if arguments.clients:
        sizes = arguments.clients, arguments.prompt_tokens, arguments.reply_tokens
        rates = [output_rate(client, *sizes) for _ in range(arguments.runs)]
        print(f"output: {statistics.median(rates):.1f} tok/s ({min(rates):.1f} to {max(rates):.1f})")
        return

    # The rules take turns, so that a drift in the machine's speed falls on both.
    runs = [{name: decode_rate(client, rule) for name, rule in RULES.items()} for _ in range(arguments.runs)]
    for name in RULES:
        rates = [run[name] for run in runs]
        print(f"{name}, streamed: {statistics.median(rates):.1f} tok/s ({min(rates):.1f} to {max(rates):.1f})")
    timed = list(turns(client, arguments.cached_tokens, arguments.new_tokens, arguments.runs))
    times, cached, computed = zip(*timed, strict=True)
    print(
        f"turn of {statistics.median(computed):.0f} tokens on {statistics.median(cached):.0f} cached: "
        f"{statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})"
    )


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        raise SystemExit(f"cannot reach the server: {error}") from None
