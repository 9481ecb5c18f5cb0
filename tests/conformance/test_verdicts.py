"""`check` against the published verdicts of Apple's compiler, and our plans against the witnesses."""

import csv
import subprocess
import sys

import pytest

from command import BINARY, FIXTURES, anekit, shared

CHIPS = "m1,m2,m3,m4,m5,m6"
FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "phi3", "granite4", "gemma3", "gemma4"]
# The host runs their recurrences.
RECURRENT = ["lfm2", "qwen3_5"]


def test_check_agrees_with_apples_compiler(figure):
    command = [sys.executable, shared("evidence/verdicts.py"), "check", "--anekit", BINARY]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = list(csv.DictReader(printed.splitlines(), delimiter="\t"))
    expected = {"accepted": "passed", "refused": "error"}
    disagreements = [(row["id"], row["errors"]) for row in rows if row["anekit"] != expected[row["apple"]]]
    figure(f"{len(disagreements)} of {len(rows)} verdicts differ")
    # docs/engine.md gives the reason for each.
    assert disagreements == [("m6s-plan/sdpa_mask", "R-SDPA-MASK")]


@pytest.mark.parametrize("weights", ["stored", "int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES + RECURRENT)
def test_every_form_of_a_language_model_has_a_witness(family, weights):
    report = anekit("check", FIXTURES / "models" / family, "--chip", CHIPS, "--weights", weights)
    assert [finding for finding in report["findings"] if finding["rule"] == "UNWITNESSED"] == []
    least = 0.95 if family in RECURRENT else 1
    assert [plan["engine_mac_fraction"] >= least for plan in report["plans"]] == [True] * 12
