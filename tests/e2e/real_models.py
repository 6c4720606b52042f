"""Serves real models with the `sinter` binary, and holds their answers to those that transformers gave."""

import argparse
import json
import os
from pathlib import Path

from logprobs import check_logprobs
from server import Json, serve

TESTS = Path(__file__).resolve().parent.parent
GOLDENS = sorted(path.stem for path in (TESTS / "golden" / "real").glob("*.json"))
CALLS_TOOLS = "ibm-granite/granite-3.1-1b-a400m-instruct"


def read_golden(name: str) -> Json:
    golden: Json = json.loads((TESTS / "golden" / "real" / f"{name}.json").read_text(encoding="utf-8"))
    return golden


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    default_binary = os.environ.get("SINTER_BIN", TESTS.parent / "target" / "release" / "sinter")
    parser.add_argument("binary", type=Path, nargs="?", default=default_binary)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", choices=GOLDENS, help="test one model")
    parser.add_argument("--model", help="with --only, a folder to use in place of the hub id")
    parser.add_argument("--no-openai", action="store_true", help="skip what needs the openai and anthropic packages")
    arguments = parser.parse_args()
    if arguments.model and not arguments.only:
        parser.error("--model needs --only")
    if not __debug__:
        parser.error("the checks are assertions, so run without -O")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.no_openai:
        print("skipped: the chats through the official clients")
    else:
        import openai_chat
        import sdk_extras
        import sdk_tools
    for name in [arguments.only] if arguments.only else GOLDENS:
        golden = read_golden(name)
        flags = ["--device", arguments.device, "--max-context", "1024"]
        with serve(arguments.binary, arguments.model or golden["repo"], flags) as server:
            for number, case in enumerate(golden["cases"], 1):
                check_logprobs(server, f"{name} {number}", case)
                if not arguments.no_openai:
                    openai_chat.check_chat(server, f"{name} {number}", case)
            if not arguments.no_openai:
                openai_chat.check_refusal(server)
            if not arguments.no_openai and golden["repo"] != CALLS_TOOLS:
                sdk_extras.check_scored_batch(server, golden["cases"])
                sdk_extras.check_samples_and_constraints(server)
                sdk_extras.check_stored_response(server)
            if not arguments.no_openai and golden["repo"] == CALLS_TOOLS:
                sdk_tools.check_openai(server)
                sdk_tools.check_anthropic(server)
                sdk_extras.check_infill(server)
    print("passed")


if __name__ == "__main__":
    main()
