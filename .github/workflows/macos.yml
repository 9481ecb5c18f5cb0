# A hosted Mac is a virtual machine with no Neural Engine. It can show that anekit builds, starts and passes its
# tests on macOS, and that the private framework has every selector with the types that we expect.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  # Apple can change the private interface in any update.
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: cargo build --locked --workspace --all-targets --features anekit/metal
      - name: Check the selectors
        run: target/debug/anekit doctor --classes --output doctor.md
      - name: Test
        if: ${{ !cancelled() }}
        run: cargo test --locked --workspace --features anekit/metal
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: doctor-${{ matrix.os }}
          path: doctor.md
