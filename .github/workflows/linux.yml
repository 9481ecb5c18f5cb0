# Runs .ci/run. A runner has no ../shared, so the tests that read other people's files are skipped and listed.
name: Linux

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      stages:
        description: The stages to run, such as training. Leave it empty for the usual ones.
        default: ""

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    # The script needs Debian 12 for Python 3.11, clang 14 and its version of GNUstep.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what the script expects
        run: |
          rustup component add clippy rustfmt
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends python3-dev python3-venv
      - name: Run the stages
        env:
          STAGES: ${{ inputs.stages }}
        run: |
          read -ra stages <<<"$STAGES"
          .ci/run "${stages[@]}"
