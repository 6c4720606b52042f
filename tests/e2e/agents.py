"""Has each real agent, started by `sinter launch`, run a tool and answer. There is no network but loopback.

The model is a table of which token follows which: it calls the agent's shell once, and then says a sentence. Needs root,
for the network namespace, and the agents on the PATH.
"""

import argparse
import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

from server import PATIENCE_SECONDS, Json

TINY = Path(__file__).resolve().parents[1] / "golden" / "qwen3.6-bf16"
SET_INTERFACE_FLAGS, INTERFACE_UP, CLONE_NEWNET = 0x8914, 1, 0x40000000
WIDTH, VOCABULARY, CONTEXT = 32, 400, 65536
ANSWER = "The tool has run."
COMMAND = "echo ran > proof"
# It renders the last message alone, so that a turn takes no time. Its last token tells the model which turn it is.
TEMPLATE = """{% if tools %}Call as <tool_call>
{"name": NAME, "arguments": ARGUMENTS}
</tool_call>{% endif %}<|im_start|>user
{{ messages | length }}<|im_end|>
<|im_start|>assistant
{% if not tools or messages | selectattr('role', 'eq', 'tool') | list %}<|box_end|>{% endif %}"""
ELSEWHERE = "http://127.0.0.1:9"
# For each agent: its shell tool, that tool's arguments, its own arguments, and a user's settings that point elsewhere.
AGENTS: dict[str, tuple[str, Json, list[str], dict[str, str]]] = {
    "claude": (
        "Bash",
        {"command": COMMAND},
        ["-p", "Go", "--allowedTools", "Bash"],
        {".claude/settings.json": json.dumps({"model": "opus", "env": {"ANTHROPIC_BASE_URL": ELSEWHERE}})},
    ),
    "codex": (
        "exec_command",
        {"cmd": COMMAND},
        ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Go"],
        {".codex/config.toml": 'model = "another"\n'},
    ),
    "opencode": (
        "bash",
        {"command": COMMAND, "description": "Leaves a proof"},
        ["run", "Go"],
        {".config/opencode/opencode.json": json.dumps({"$schema": ELSEWHERE, "model": "another/model"})},
    ),
}


def write_model(folder: Path, call: Json) -> None:
    """One layer that adds nothing, between an embedding and a head that give each token its successor."""
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())
    added, call_text = tokenizer["added_tokens"], f"\n{json.dumps(call)}\n"
    added += [
        added[-1] | {"id": added[-1]["id"] + 1 + at, "content": text} for at, text in enumerate([call_text, ANSWER])
    ]
    ids = {token["content"]: token["id"] for token in added}
    said = [ids[text] for text in ("<tool_call>", call_text, "</tool_call>", "<|im_end|>", ANSWER)]
    following = {said[0]: 1, said[1]: 2, said[2]: 3, ids["<|box_end|>"]: 4, said[4]: 3}

    def unit(index: int | None, size: float = 1) -> list[float]:
        return [size * (at == index) for at in range(WIDTH)]

    matrices = {
        "model.embed_tokens": [unit(following.get(token, 0)) for token in range(VOCABULARY)],
        "lm_head": [unit(said.index(token) if token in said else None, 8) for token in range(VOCABULARY)],
    }
    for name in [f"self_attn.{letter}" for letter in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        matrices[f"model.layers.0.{name}_proj"] = [unit(None)] * WIDTH
    tensors = {name: ([len(rows), WIDTH], [x for row in rows for x in row]) for name, rows in matrices.items()}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}"] = ([WIDTH], [1.0] * WIDTH)
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        start, data = len(data), data + struct.pack(f"<{len(values)}f", *values)
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    config = {
        "model_type": "llama", "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1,
        "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": VOCABULARY, "rms_norm_eps": 1e-6,
        "max_position_embeddings": CONTEXT, "rope_theta": 1e4, "tie_word_embeddings": False, "eos_token_id": said[3],
    }  # fmt: skip
    settings = json.loads((TINY / "tokenizer_config.json").read_text()) | {"chat_template": TEMPLATE}
    folder.mkdir()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    for name, contents in [("config", config), ("tokenizer", tokenizer), ("tokenizer_config", settings)]:
        (folder / f"{name}.json").write_text(json.dumps(contents))


def leave_the_network() -> None:
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        raise SystemExit("cannot make a network namespace: run this as root")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_UP))


def try_agent(binary: Path, agent: str, home: Path) -> None:
    tool, arguments, agent_args, settings = AGENTS[agent]
    # A second model makes the server refuse every name but the right one.
    models = [home / "scripted", home / "other"]
    for model in models:
        write_model(model, {"name": tool, "arguments": arguments})
    for name, text in settings.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text)
    (project := home / "project").mkdir()
    command = [
        binary,
        "launch",
        agent,
        *(f"--model={model}" for model in models),
        "-c",
        "64k",
        "--device",
        "cpu",
        "--api-key",
        "hush",
        "--",
        *agent_args,
    ]
    reply = subprocess.run(
        command, cwd=project, env={"PATH": os.environ["PATH"], "HOME": str(home)}, stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE, text=True, timeout=PATIENCE_SECONDS, check=False,
    )  # fmt: skip
    log = (home / ".local/state/sinter/server-1919.log").read_text()
    assert reply.returncode == 0 and ANSWER in reply.stdout, f"{reply}\n{log}"
    assert (project / "proof").is_file(), f"the tool did not run\n{log}"
    assert "refused" not in log and "loading other" not in log, log
    kept = {name: (home / name).read_text() for name in settings}
    assert kept == settings, f"the user's settings changed to {kept}"
    print(f"{agent} passed, in {log.count('request api=')} requests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("agents", nargs="+", choices=AGENTS)
    arguments = parser.parse_args()
    leave_the_network()
    for agent in arguments.agents:
        with tempfile.TemporaryDirectory() as home:
            try_agent(arguments.binary.resolve(), agent, Path(home))


if __name__ == "__main__":
    main()
