"""`from_torch` on modules as they are, against PyTorch."""

from collections import namedtuple

import anekit
import numpy as np
import pytest
import torch
from torch import nn

CPU = {"device": "cpu"}
Parts = namedtuple("Parts", ["total", "halves"])


def same(ours, theirs, tolerance=1e-5):
    np.testing.assert_allclose(ours, theirs.detach(), atol=tolerance)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, features, mask=None, *, shift=None, is_squared=False):
        y = self.linear(features["a"] + features["b"][0])
        y = y if mask is None else y * mask
        y = y if shift is None else y + shift
        return Parts((y * y if is_squared else y).sum(-1), {"low": y[:, :2], "high": y[:, 2:], "none": None})


def features(rows):
    return {"a": torch.randn(rows, 4), "b": [torch.randn(rows, 4)]}


def test_keywords_dicts_and_none_go_in_and_names_come_out():
    module = Mixed()
    keywords = {"shift": torch.ones(4), "is_squared": True}
    model = anekit.from_torch(module, (features(2), None), example_kwargs=keywords, **CPU)
    assert [port.name for port in model.inputs] == ["features_a", "features_b_0", "shift"]
    assert [port.name for port in model.outputs] == ["total", "halves_low", "halves_high"]
    given, shift = features(2), torch.randn(4)
    ours = model(shift=shift.tolist(), features=given)
    theirs = module(given, shift=shift, is_squared=True)
    same(ours.total, theirs.total)
    same(ours["halves"]["high"], theirs.halves["high"])
    _, low, _ = ours
    same(low, theirs.halves["low"])
    for wrong in ({"is_squared": False}, {"mask": torch.ones(4)}):
        with pytest.raises(anekit.InputError, match="in the example"):
            model(given, shift=shift, **wrong)


def test_numbers_stay_inputs_and_one_named_output_stays_an_array():
    class Scaled(nn.Module):
        def forward(self, x, factor):
            return {"y": x * factor}

    y = anekit.from_torch(Scaled(), (torch.ones(2), 2.0), **CPU)([1, 2], 3)
    assert isinstance(y, np.ndarray) and y.tolist() == y.y.tolist() == y["y"].tolist() == [3, 6]
    assert y[1] == 6 and type(y + 1) is np.ndarray and y.sum() == 9


def test_a_flexible_model_is_saved_and_compiled(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d((2, 3)), nn.RMSNorm(3, 1e-2))
    example = torch.randn(1, 3, 8, 8)
    model = anekit.from_torch(module, example, flexible_axes={"input": [0, -1]}, output_names=["y"], **CPU)
    assert model.inputs[0].shape == (None, 3, 8, None)
    model.save(tmp_path / "saved.onnx")
    [plan] = anekit.compile(model, tmp_path / "compiled", chip="m4", placement="engine")
    assert not plan.host_ops
    del model
    wider = torch.randn(3, 3, 8, 13)
    same(anekit.load(tmp_path / "saved.onnx", **CPU).run({"input": wider})["y"], module(wider))
    same(anekit.load(tmp_path / "compiled", device="sim")(example), module(example), 0.03)


def test_scripted_and_bf16_modules_are_taken():
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    same(anekit.from_torch(torch.jit.script(module), x, **CPU)(x), module(x))
    model = anekit.from_torch(module.bfloat16(), x.bfloat16(), **CPU)
    assert module.weight.dtype == torch.bfloat16
    same(model(x), module.float()(x))


def test_a_size_that_the_trace_fixes_is_refused():
    class Mean(nn.Module):
        def forward(self, x):
            return x.sum(0) / len(x)

    with pytest.raises(anekit.InputError, match="leave that axis fixed"):
        anekit.from_torch(Mean(), torch.ones(2, 3), flexible_axes={"x": [0]}, **CPU)
    for axes, message in (({"y": [0]}, "the inputs are: x"), ({"x": [2]}, "no axis 2")):
        with pytest.raises(anekit.InputError, match=message):
            anekit.from_torch(Mean(), torch.ones(2, 3), flexible_axes=axes, **CPU)


def test_a_hugging_face_cache_goes_round():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    module = LlamaForCausalLM(LlamaConfig(vocab_size=11, num_hidden_layers=2, **sizes))
    tokens = torch.randint(11, (1, 6))
    with torch.no_grad():
        cache = module(tokens[:, :3]).cache
    example = {"input_ids": tokens[:, 3:4], "cache": cache}
    model = anekit.from_torch(module, example, flexible_axes={"cache": [2]}, **CPU)
    assert cache.get_seq_length() == 3
    for position in (3, 4):
        output = model(input_ids=tokens[:, position : position + 1], cache=cache)
        cache = output.cache
    expected = module(tokens).logits
    same(output.logits, expected[:, 4:5])
    same(module(tokens[:, 5:], cache=cache).logits.detach(), expected[:, 5:])
