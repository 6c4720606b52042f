#!/usr/bin/env bash
# Checks a trained chat model on this machine, with the sinter and ir-check on the PATH.
# Usage: [FILLER_LINES=400] check_checkpoint.sh MODEL [FLAGS THAT ir-check AND sinter chat SHARE...]
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 DIR|HUB_ID [FLAGS...]" >&2; exit 2; }
flags=(--model "$@")
fail() { echo "FAILED: $1"; exit 1; }

sinter --version
echo "== The machine"
sinter doctor || true

echo "== Every launch of the first four layers, against the interpreter"
ir-check --layers 4 "${flags[@]}" | tail -n 2 || fail "ir-check did not pass"

# The interpreter reads the same model file, so only an answer shows that the file means what the weights were trained for.
echo "== The whole model, on a question about a long text"
text=$(for number in $(seq 1 "${FILLER_LINES:-400}"); do echo "Line $number is not important."; done)
# The question is harmless, since a model that refuses to answer would fail.
question="My dog is called Oliver. $text What is my dog called?"
reply=$(sinter chat --no-thinking --temperature 0 --max-tokens 32 --prompt "$question" "${flags[@]}") || fail "it cannot chat"
echo "$reply"
grep -qi oliver <<<"$reply" || fail "the reply lacks the name, Oliver"
echo passed
