#!/usr/bin/env bash
# Installs sinter and ir-check from the .crate files that `cargo package --workspace` writes.
# Usage: install_packages.sh FOLDER [FLAGS OF cargo install...]
set -euo pipefail
[ -d "${1:-}" ] || { echo "usage: $0 FOLDER_OF_CRATES [FLAGS OF cargo install...]" >&2; exit 2; }
packages=$1 unpacked=$(realpath "$1")/unpacked
mkdir "$unpacked"
trap 'rm -rf "$unpacked"' EXIT
shift

# The packages name each other as if a registry had them.
patches=()
for package in "$packages"/sinter-*.crate; do
  name=$(basename "${package%-[0-9]*}")
  [ "$name" != sinter-tests ] || continue
  mkdir "$unpacked/$name" || { echo "$packages holds more than one version of $name" >&2; exit 2; }
  tar -xzmf "$package" -C "$unpacked/$name" --strip-components 1
  [ "$name" = sinter-cli ] || patches+=(--config "patch.crates-io.$name.path='$unpacked/$name'")
done
cargo install --locked --path "$unpacked/sinter-cli" "${patches[@]}" "$@"
