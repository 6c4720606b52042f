#!/usr/bin/env bash
# Writes a tarball of a wheel's two binaries beside the wheel, and prints its path. Usage: make_tarball.sh WHEEL
set -euo pipefail
[ -f "${1:-}" ] || { echo "usage: $0 WHEEL" >&2; exit 2; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
IFS=- read -r _ version _ _ platform <<<"$(basename "$1" .whl)"
name=sinter-$version-${platform%%.*}

python3 -m zipfile -e "$1" "$work/wheel"
install -D -t "$work/$name/bin" "$work"/wheel/*.data/scripts/*
install -m 644 -t "$work/$name" "$(dirname "$0")/../LICENSE"
tar -czf "$(dirname "$1")/$name.tar.gz" -C "$work" --owner 0 --group 0 "$name"
echo "$(dirname "$1")/$name.tar.gz"
