"""Dropout and checkpoints of a graph's Trainer."""

import anekit
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from command import FIXTURES

# Two steps of `start(rate=0)`, in the first version of the format.
FIRST_VERSION = FIXTURES / "checkpoints/trainer-v1.safetensors"
BATCH = {"x": np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)}


def start(rate=0.5, offset=1, device="cpu", **own):
    graph = anekit.Graph()
    error = (graph.input("x", (4, 3)) * graph.parameter("w", [1.0, 2, 3])).dropout(rate) - offset
    return anekit.Trainer((error * error).mean(), lr=0.1, clip=0, device=device, **own)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_dropout_is_only_on_in_steps(device):
    graph = anekit.Graph()
    y = (graph.input("x", (100, 100)) * graph.parameter("w", [1.0])).dropout(0.2)
    graph.output("y", y)
    batch = {"x": np.ones((100, 100))}
    assert (anekit.load(graph, device=device)(batch["x"]) == 1).all()
    trainer = anekit.Trainer((y * y).mean(), device=device)
    assert trainer.loss(batch) == pytest.approx(1, abs=1e-3)
    step = trainer.step(batch)
    assert step.loss == pytest.approx(1 / 0.8, abs=0.02)
    # The gradient has the same mask.
    assert step.gradient_norm == pytest.approx(2 * step.loss, rel=1e-2)
    with pytest.raises(anekit.InputError, match="from 0 to 1"):
        y.dropout(1.5)


def test_a_resumed_run_drops_the_same_elements(tmp_path):
    unbroken = start(seed=3)
    unbroken.step(BATCH)
    unbroken.save_checkpoint(tmp_path / "one")
    resumed = start()
    resumed.load_checkpoint(tmp_path / "one")
    assert [resumed.step(BATCH) for _ in range(3)] == [unbroken.step(BATCH) for _ in range(3)]


def test_the_first_version_goes_on_as_pytorch_does():
    trainer = start(rate=0)
    trainer.load_checkpoint(FIRST_VERSION)
    assert trainer.step(BATCH).step == 3
    weight = torch.tensor([1.0, 2, 3], requires_grad=True)
    optimizer = torch.optim.Adam([weight], 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (torch.tensor(BATCH["x"]) * weight - 1).square().mean().backward()
        optimizer.step()
    np.testing.assert_allclose(trainer.parameters()["w"], weight.detach(), rtol=1e-5)


def test_a_wrong_file_changes_nothing(tmp_path):
    content = FIRST_VERSION.read_bytes()
    save_file(load_file(FIRST_VERSION), tmp_path / "weights")
    wrong = {
        "checksum is wrong": content[:-1] + bytes([content[-1] ^ 1]),
        "damaged": content[:-1],
        "upgrade anekit": content.replace(b'version\\":1', b'version\\":9'),
        "no checkpoint of a Trainer": (tmp_path / "weights").read_bytes(),
    }
    trainer = start(rate=0)
    for message, data in wrong.items():
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(anekit.InputError, match=message):
            trainer.load_checkpoint(tmp_path / "file")
    assert trainer.steps == 0 and trainer.parameters()["w"].tolist() == [1, 2, 3]
    with pytest.raises(anekit.InputError, match="another model"):
        start(rate=0, offset=2).load_checkpoint(FIRST_VERSION)
    with pytest.raises(anekit.InputError, match="it is a folder"):
        trainer.save_checkpoint(tmp_path)
