# Builds the wheel and the tarball for glibc 2.28, tries them, and attaches them to a draft release of the tag.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          manylinux: "2_28"
          rust-toolchain: "1.95"
          args: --release --out dist
      - name: Take the folder over from the build's container
        run: sudo chown -R "$USER" dist
      - name: Install the wheel with no compiler, and serve a model
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --constraint .ci/requirements.txt uv
          .ci/installed dist/*.whl
      - name: Run the tarball's binaries on glibc 2.28
        run: |
          mkdir unpacked
          tar -xzf "$(scripts/make_tarball.sh dist/*.whl)" -C unpacked --strip-components 1
          test "$(stat -c %s unpacked/bin/sinter)" -lt 30000000
          docker run --rm -v "$PWD:/work:ro" almalinux:8 /work/unpacked/bin/sinter \
            chat /work/tests/golden/qwen3.6-bf16 --prompt Hello --max-tokens 4
          cd dist
          sha256sum ./*.whl ./*.tar.gz >SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  image:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: docker build -t sinter .
      - run: docker run --rm -v "$PWD/tests/golden:/golden:ro" sinter compile /golden/qwen3.6-bf16 --target sm_86

  crates:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: cargo package --workspace --locked --no-verify
      - run: scripts/install_packages.sh target/package --debug --root installed
      - run: installed/bin/sinter chat tests/golden/qwen3.6-bf16 --prompt Hello --max-tokens 4

  release:
    if: github.ref_type == 'tag'
    needs: [wheel, image, crates]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." dist/*
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
