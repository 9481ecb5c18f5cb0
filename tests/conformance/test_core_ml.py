"""Core ML models that coremltools converts here, against PyTorch or numpy."""

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from PIL import Image

import e5_writer
from command import anekit, attempt, run

generator = np.random.default_rng(0)
DEVICES = pytest.mark.parametrize("device", [["cpu"], ["sim", "--placement", "engine"]], ids=["cpu", "sim"])


def convert(source, path, **settings):
    ct.convert(source, minimum_deployment_target=ct.target.iOS18, skip_model_load=True, **settings).save(
        str(path)
    )
    return path


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01 * np.abs(expected).max())


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    return torch.jit.trace(
        torch.nn.Sequential(*layers).eval().requires_grad_(False), torch.zeros(1, 3, 8, 12)
    )


@DEVICES
def test_an_image_classifier_takes_a_picture_and_gives_the_class(network, device, tmp_path):
    image = ct.ImageType(
        "picture", (1, 3, 8, 12), scale=1 / 64, bias=[-1, 0, 1], color_layout=ct.colorlayout.BGR
    )
    labels = ["cat", "dog", "émeu", 'say "fox"']
    model = convert(
        network, tmp_path / "a b.mlpackage", inputs=[image], classifier_config=ct.ClassifierConfig(labels)
    )
    (function,) = anekit("inspect", model)["functions"]
    assert (function["inputs"][0]["image"], function["class_labels"]) == ("bgr", labels)
    pixels = generator.integers(0, 256, (8, 12, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "p.png")
    anekit(
        "run",
        model,
        "--input",
        f"picture={tmp_path / 'p.png'}",
        "--output",
        tmp_path / "o.npz",
        "--device",
        *device,
    )
    planes = torch.from_numpy(pixels[..., ::-1] / 64 + [-1, 0, 1]).float().permute(2, 0, 1)
    expected = network(planes[None])[0].numpy()
    with np.load(tmp_path / "o.npz") as outputs:
        close(outputs["classLabel_probs"], expected)
        assert outputs["classLabel"] == expected.argmax()


@DEVICES
@pytest.mark.parametrize("is_enumerated", [False, True])
def test_flexible_shapes_are_kept_to(network, is_enumerated, device, tmp_path):
    enumerated = ct.EnumeratedShapes([(1, 3, 8, 12), (1, 3, 8, 20)])
    shape = enumerated if is_enumerated else (1, 3, 8, ct.RangeDim(4, 20, default=12))
    model = convert(
        network, tmp_path / "m.mlpackage", inputs=[ct.TensorType("x", shape)], outputs=[ct.TensorType("y")]
    )
    x = generator.standard_normal((1, 3, 8, 20), np.float32)
    close(run(model, {"x": x}, "--device", *device)["y"], network(torch.from_numpy(x)).numpy())
    np.save(tmp_path / "x.npy", np.zeros((1, 3, 8, 21), np.float32))
    refused = attempt("run", model, "--input", f"x={tmp_path / 'x.npy'}", "--device", *device)
    assert refused.returncode == 2
    assert "[1, 3, 8, 21]" in refused.stderr and "20" in refused.stderr


@DEVICES
@pytest.mark.parametrize("steps", [0, 3, 4])
def test_a_loop_and_a_branch_that_the_inputs_decide(steps, device, loop):
    x = np.float32([1, -2, 0.5])
    outputs = run(loop, {"x": x, "steps": np.int32([steps])}, "--device", *device)
    for step in range(steps):
        x = x + 1 if step % 2 else 2 * x
    close(outputs["y"], x)


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    @mb.program([mb.TensorSpec((3,)), mb.TensorSpec((1,), types.int32)], opset_version=ct.target.iOS18)
    def program(x, steps):
        def body(step, value):
            is_odd = mb.squeeze(x=mb.equal(x=mb.mod(x=step, y=2), y=1))
            changed = mb.cond(
                pred=is_odd, _true_fn=lambda: mb.add(x=value, y=1.0), _false_fn=lambda: mb.mul(x=value, y=2.0)
            )
            return mb.add(x=step, y=1), changed

        _, last = mb.while_loop(
            _cond=lambda step, _: mb.less(x=step, y=steps), _body=body, loop_vars=(np.int32([0]), x)
        )
        return mb.identity(x=last, name="y")

    return convert(program, tmp_path_factory.mktemp("loop") / "loop.mlpackage")


class BareGru(torch.nn.Module):
    """Leaves out the layer's checks of sizes, which coremltools cannot convert with our numpy."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, start):
        return torch.gru(x, start, list(self.layer.parameters()), True, 1, 0.0, False, False, False)


@DEVICES
def test_a_pytorch_gru_which_converts_to_a_loop(device, tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.GRU(6, 8).eval().requires_grad_(False)
    given = {"x": torch.randn(5, 2, 6), "start": torch.randn(1, 2, 8)}
    inputs = [ct.TensorType(name, value.shape) for name, value in given.items()]
    traced = torch.jit.trace(BareGru(layer).eval(), tuple(given.values()))
    model = convert(
        traced, tmp_path / "gru.mlpackage", inputs=inputs, outputs=[ct.TensorType("y"), ct.TensorType("h")]
    )
    outputs = run(model, {name: value.numpy() for name, value in given.items()}, "--device", *device)
    close(outputs["y"], layer(*given.values())[0].numpy())


@DEVICES
def test_a_state_lasts_from_call_to_call(device, tmp_path):
    @mb.program(
        [mb.TensorSpec((4,), types.fp16), mb.StateTensorSpec((4,), types.fp16)], opset_version=ct.target.iOS18
    )
    def program(x, total):
        updated = mb.coreml_update_state(state=total, value=mb.add(x=mb.read_state(input=total), y=x))
        return mb.add(x=updated, y=np.float16(1), name="y")

    model, x = convert(program, tmp_path / "sum.mlpackage"), np.float16([1, 2, 3, 4])
    close(run(model, {"x": x}, "--device", *device)["y"], x + 1)


def test_an_old_neural_network_is_refused_by_name(network, tmp_path):
    old = ct.convert(
        network, inputs=[ct.TensorType("x", (1, 3, 8, 12))], convert_to="neuralnetwork", skip_model_load=True
    )
    old.save(str(tmp_path / "old.mlmodel"))
    refused = attempt("inspect", tmp_path / "old.mlmodel")
    assert refused.returncode == 2
    assert "neural network" in refused.stderr and "mlprogram" in refused.stderr


def test_an_e5_bundle_gives_its_build_info_and_dispatches(tmp_path):
    file = tmp_path / "hash.bundle" / "H16G.bundle" / "H16G.e5"
    file.parent.mkdir(parents=True)
    file.write_bytes(e5_writer.e5())
    found = anekit("inspect", tmp_path / "hash.bundle")
    assert (found["format"], found["build_info"]) == ("e5", e5_writer.BUILD_INFO)
    assert [dispatch["kind"] for dispatch in found["dispatches"]] == ["Cast", "AneInference"]
    assert set(e5_writer.SYMBOLS) < set(found["strings"])
    file.write_bytes(e5_writer.e5()[:40])
    assert "truncated" in attempt("inspect", file).stderr


def test_an_input_with_a_default_value_may_be_left_out(tmp_path):
    class Weighted(torch.nn.Module):
        def forward(self, x, weight):
            return x * weight

    x = generator.standard_normal((2, 3), np.float32)
    traced = torch.jit.trace(Weighted().eval(), (torch.ones(2, 3), torch.ones(2, 3)))
    ports = [
        ct.TensorType("x", (2, 3)),
        ct.TensorType("weight", (2, 3), default_value=np.full((2, 3), 2.5, np.float32)),
    ]
    model = convert(traced, tmp_path / "m.mlpackage", inputs=ports, outputs=[ct.TensorType("y")])
    anekit("compile", model, "-o", tmp_path / "out")
    for program in (model, tmp_path / "out"):
        close(run(program, {"x": x})["y"], 2.5 * x)
        close(run(program, {"x": x, "weight": x})["y"], x * x)
