"""Has Codex CLI, configured as docs/agents.md says, complete a turn. Both run where there is no network but loopback."""

import argparse
import ctypes
import fcntl
import os
import re
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

from server import PATIENCE_SECONDS, serve

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "agents.md"
QUIET = [
    "check_for_update_on_startup=false",
    "analytics.enabled=false",
    "feedback.enabled=false",
    'otel.exporter="none"',
    'otel.metrics_exporter="none"',
    *(f"features.{name}=false" for name in ("apps", "plugins", "remote_plugin")),
    *(f"features.{name}=false" for name in ("daemon_auto_start", "daemon_updates", "unbounded_connection_retries")),
]
# With these and instructions of one line, the prompt is short enough for a slow CPU.
BRIEF = [f"features.{name}=false" for name in ("multi_agent", "goals", "view_image", "sleep_tool", "tool_suggest")]
BRIEF += ["skills.include_instructions=false", "include_permissions_instructions=false"]
SET_INTERFACE_FLAGS, INTERFACE_UP = 0x8914, 1
CLONE_NEWNET = 0x40000000


def leave_the_network() -> None:
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        raise SystemExit("cannot make a network namespace: run this as root")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_UP))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("codex", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--brief", action="store_true", help="shorten the prompt, and use one thread")
    arguments = parser.parse_args()
    leave_the_network()
    os.environ["HF_HUB_OFFLINE"] = "1"
    (config,) = re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    flags = ["--max-context", "32768", "--max-output-tokens", "200", *["--cpu-threads", "1"] * arguments.brief]
    with serve(arguments.binary, arguments.model, flags) as server, tempfile.TemporaryDirectory() as home:
        Path(home, "config.toml").write_text(config.replace("http://127.0.0.1:1919", server.url))
        answer = Path(home, "answer")
        command = [arguments.codex, "exec", "--skip-git-repo-check", "--sandbox", "read-only", "-o", answer]
        Path(home, "instructions").write_text("Answer the user's question in one sentence.")
        settings = QUIET + [*BRIEF, f'model_instructions_file="{home}/instructions"'] * arguments.brief
        command += [*(f"--config={setting}" for setting in settings), "What is the capital of France? Use no tool."]
        environment = {"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home}
        subprocess.run(
            command, cwd=home, env=environment, stdin=subprocess.DEVNULL, timeout=PATIENCE_SECONDS, check=True
        )
        assert answer.read_text().strip(), "the turn ended without an answer"
    print("passed")


if __name__ == "__main__":
    main()
