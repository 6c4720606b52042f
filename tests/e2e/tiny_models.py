"""Serves the golden models, whose weights are random, under the chat templates of their real families."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from server import Json, Server, serve

REPOSITORY = Path(__file__).resolve().parents[2]
TEMPLATES = REPOSITORY.parent / "shared" / "chat"
FAMILIES = {"qwen3.6-bf16": "qwen3.6-35b-a3b.jinja", "flash-next-bf16": "qwen3.8-flash-next.jinja"}

FILE_SCHEMA: Json = {
    "type": "object",
    "properties": {"path": {"enum": ["a.rs", "b.rs"]}, "line": {"type": "integer", "minimum": 1, "maximum": 99}},
    "required": ["path", "line"],
    "additionalProperties": False,
}
READ_TOOL: Json = {"type": "function", "function": {"name": "read", "parameters": FILE_SCHEMA, "strict": True}}
# With these, even random weights reason briefly and then make one valid call.
CALLING: Json = {
    "tools": [READ_TOOL],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "thinking_token_budget": 12,
}


def parse_arguments(description: str | None) -> argparse.Namespace:
    """Ends the program, as a skipped test, if the templates are absent and not required."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if not TEMPLATES.is_dir():
        print(f"skipped: {TEMPLATES} is absent")
        raise SystemExit("shared" in os.environ.get("SINTER_REQUIRE", "").split(","))
    return arguments


@contextmanager
def serve_tiny(arguments: argparse.Namespace, name: str, flags: Sequence[str]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(REPOSITORY / "tests" / "golden" / name, Path(scratch) / name)
        shutil.copy(TEMPLATES / FAMILIES[name], folder / "chat_template.jinja")
        all_flags = ["--device", arguments.device, "--cpu-threads", "1", *flags]
        with serve(arguments.binary, str(folder), all_flags, quiet=True) as server:
            yield server
