# Builds the command, the libraries and the wheel for each platform, tries each, and attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { os: macos-15, target: aarch64-apple-darwin }
          - { os: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { os: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
    runs-on: ${{ matrix.os }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build the command
        run: |
          cargo build --release --locked -p anekit-cli
          folder=anekit-$TARGET
          mkdir -p dist "$folder/completions"
          cp target/release/anekit README.md LICENSE-* "$folder"
          for shell in bash fish zsh; do
            "$folder/anekit" completions "$shell" >"$folder/completions/anekit.$shell"
          done
          tar -czf "dist/$folder.tar.gz" "$folder"
      - name: Build the C library and the provider for ONNX Runtime
        run: |
          folder=libanekit-$TARGET
          scripts/install-libraries "$folder"
          cp -r README.md LICENSE-* crates/c/examples "$folder"
          tar -czf "dist/$folder.tar.gz" "$folder"
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist --target-dir target/wheel
          manylinux: "2_28"
      - name: Try each
        run: |
          pip install dist/*.whl
          for command in "anekit-$TARGET/anekit" anekit; do
            "$command" generate "Hello" --model tests/fixtures/models/llama --max-tokens 8
          done
          for package in anekit anekit-static; do
            read -ra flags <<<"$(PKG_CONFIG_PATH=$PWD/libanekit-$TARGET/lib/pkgconfig pkg-config --cflags --libs "$package")"
            cc crates/c/examples/generate.c "${flags[@]}" -o generate
            ./generate tests/fixtures/models/llama "Hello"
          done
          pip install onnxruntime
          register='import sys, onnxruntime; onnxruntime.register_execution_provider_library("anekit", sys.argv[1])'
          python -c "$register" "$PWD/libanekit-$TARGET"/lib/libanekit_onnxruntime.*
          python -c 'import anekit; assert anekit.onnxruntime.session_options().has_providers()'
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum -- *.tar.gz *.whl >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" ./* --repo "$GITHUB_REPOSITORY" --draft --generate-notes
