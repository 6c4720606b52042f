"""Kills a server that keeps its prefix cache on disk, and resumes the conversation in the next one."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

from server import PATIENCE_SECONDS, Server, serve
from tiny_models import FAMILIES, REPOSITORY, TEMPLATES, parse_arguments

NAME = "flash-next-bf16"
QUESTION = {"messages": [{"role": "user", "content": "word " * 100}], "max_tokens": 8, "temperature": 0}


def ask(server: Server) -> tuple[object, int]:
    reply = server.post("/v1/chat/completions", QUESTION | {"logprobs": True})
    return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def main() -> None:
    arguments = parse_arguments(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        model, cache = shutil.copytree(REPOSITORY / "tests/golden" / NAME, Path(scratch) / NAME), Path(scratch) / "kv"
        shutil.copy(TEMPLATES / FAMILIES[NAME], model / "chat_template.jinja")

        def start(*flags: str, status: int = 0) -> contextlib.AbstractContextManager[Server]:
            all_flags = ["--device", arguments.device, "--prefix-cache-dir", str(cache), *flags]
            return serve(arguments.binary, str(model), all_flags, quiet=True, status=status)

        with start(status=-signal.SIGKILL) as server:
            cold, cached = ask(server)
            assert cached == 0
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not list(cache.glob("*/*.end")):
                assert time.monotonic() < deadline, "nothing was saved"
                time.sleep(0.01)
            os.kill(server.pid, signal.SIGKILL)

        with start() as server:
            resumed, cached = ask(server)
            assert resumed == cold and cached > 300, (resumed, cold, cached)
            assert server.metrics()["sinter:prefix_cache_disk_hits_total"] == cached

        for flags in (["--dummy-weight"], ["--layers", "3"]):
            with start(*flags) as server:
                assert ask(server)[1] == 0, flags

        # Other weights under the same name, size and date.
        shard = model / "model-00002-of-00003.safetensors"
        before, content = shard.stat(), bytearray(shard.read_bytes())
        content[-2] ^= 1
        shard.write_bytes(content)
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        with start() as server:
            assert ask(server)[1] == 0


if __name__ == "__main__":
    main()
