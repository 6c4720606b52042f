"""Compares Sinter's prompts with those of transformers, for every chat template (*.jinja) in a folder.

It needs the packages transformers and jinja2. A conversation that transformers refuses is not compared. Public
templates come with llama.cpp (models/templates) and vLLM (examples).
"""

import argparse
import json
import os
import re
import shutil
import tempfile
import time
import urllib.error
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from server import Json, Server, serve

GOLDEN = Path(__file__).resolve().parents[1] / "golden"
SPECIAL_TOKENS = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
# The conversations that Sinter reshapes on purpose, by a text that the template holds.
RESHAPED = {
    "<|tool_calls_section_begin|>": ["a call", "two calls"],
    "<tool_call|>": ["two calls"],
    "<|call|>": ["two calls"],
    "[THINK]": ["a history", "thinking on", "two calls"],
    "tool\u2581calls\u2581begin": ["thinking on"],
}
CLOCK = re.compile(r"\d\d:\d\d(:\d\d(\.\d+)?)?")

PROPERTIES: Json = {
    "path": {"type": "string", "description": 'The file\'s <name> & "more".'},
    "limit": {"type": ["integer", "null"], "minimum": 1, "default": None, "description": "Lines."},
    "mode": {"type": "string", "enum": ["a", "é"], "default": "a", "description": "How."},
    "ratio": {"type": "number", "maximum": 1e-07, "default": 30.0, "description": "A share."},
    "all": {"type": "boolean", "default": False, "description": "Everything."},
    "edits": {"type": "array", "items": {"type": "object", "properties": {"to": {"type": "string"}}}},
}
SCHEMA: Json = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": "read", "description": "Reads a file.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {"properties": {}}}},
]
ARGUMENTS: Json = {"path": "a\n'b'", "limit": None, "ratio": 1e-07, "all": True, "edits": [{"to": 'it\'s "é"'}, 2.0]}


def message(role: str, content: str, **more: object) -> Json:
    return {"role": role, "content": content} | more


def call(number: int, name: str, arguments: Json) -> Json:
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def requests() -> dict[str, Json]:
    system, question = message("system", "Be brief.\n"), message("user", " What's <b>2 % 3</b>?\n\n五 ")
    answer = message("assistant", "Two.", reasoning_content="Hm.")
    calls = [call(0, "read", ARGUMENTS), call(1, "now", {})]
    results = [message("tool", '{"ok": true}', tool_call_id=c["id"], name=c["function"]["name"]) for c in calls]
    one = [message("assistant", "", tool_calls=calls[:1]), results[0]]
    two = [message("assistant", "On it.", tool_calls=calls, reasoning_content="Plan."), *results]
    return {
        "a question": {"messages": [question]},
        "a history": {"messages": [system, question, answer, question]},
        "thinking on": {"messages": [question, answer, question], "chat_template_kwargs": {"enable_thinking": True}},
        "thinking off": {"messages": [system, question], "chat_template_kwargs": {"enable_thinking": False}},
        "a prefill": {"messages": [question, message("assistant", "It is")], "continue_final_message": True},
        "tools": {"messages": [question], "tools": TOOLS},
        "a call": {"messages": [system, question, *one], "tools": TOOLS},
        "two calls": {"messages": [question, *two, answer, question], "tools": TOOLS[:1]},
    }


def expected_prompt(source: str, request: Json) -> str | None:
    continues = request.get("continue_final_message", False)
    variables = SPECIAL_TOKENS | request.get("chat_template_kwargs", {})
    try:
        return render_jinja_template(
            [request["messages"]],
            request.get("tools"),
            chat_template=source,
            continue_final_message=continues,
            add_generation_prompt=not continues,
            **variables,
        )[0][0]
    except Exception:  # noqa: BLE001 (a template can raise anything)
        return None


def difference(server: Server, request: Json, expected: str) -> str | None:
    try:
        found = server.post("/detokenize", server.post("/tokenize", request))["prompt"]
    except urllib.error.HTTPError as error:
        return str(json.load(error)["error"]["message"])
    found, expected = CLOCK.sub("", found), CLOCK.sub("", expected)
    start = max(len(os.path.commonprefix([found, expected])) - 30, 0)
    return None if found == expected else f"{found[start:][:90]!r}, not {expected[start:][:90]!r}"


def compare(binary: Path, folder: Path, template: Path) -> list[str | None]:
    """One entry for each conversation that is compared."""
    source = template.read_text()
    shutil.copy(template, folder / "chat_template.jinja")
    # Sinter refuses tools that a template would drop, and puts calls into the content if it has no field for them.
    wanted = {
        name: (request, expected)
        for name, request in requests().items()
        if ("tools" not in request or "tools" in source) and ("call" not in name or "tool_calls" in source)
        if not any(text in source and name in names for text, names in RESHAPED.items())
        if (expected := expected_prompt(source, request)) is not None
    }
    if not wanted:
        return []
    try:
        with serve(binary, str(folder), ["--device", "cpu", "--cpu-threads", "1", "--layers", "1"], True) as server:
            found = {name: difference(server, *case) for name, case in wanted.items()}
    except AssertionError as error:
        return [str(error)]
    return [fault and f"{name}: {fault}" for name, fault in found.items()]


def check_recorded_cases() -> None:
    """The unit tests hold Sinter to these results, and this holds the results to Jinja."""
    recorded = json.loads((GOLDEN / "jinja.json").read_text())
    for source, result in recorded["cases"]:
        assert render_jinja_template([[]], chat_template=source, **recorded["variables"])[0] == [result], source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    os.environ["TZ"] = "UTC"
    time.tzset()
    check_recorded_cases()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(GOLDEN / "qwen3.6-bf16", Path(scratch) / "model")
        (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS))
        for template in sorted(arguments.folder.glob("*.jinja")):
            results[template.name] = compare(arguments.binary, folder, template)
            for fault in filter(None, results[template.name]):
                print(f"{template.name}: {fault}", flush=True)
    prompts = [fault for faults in results.values() for fault in faults]
    print(f"{prompts.count(None)} of {len(prompts)} prompts agree, from {sum(map(bool, results.values()))} templates")
    raise SystemExit(not prompts or any(prompts))


if __name__ == "__main__":
    main()
