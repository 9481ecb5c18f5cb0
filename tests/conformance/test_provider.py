"""The execution provider inside the stock ONNX Runtime, against its CPU provider."""

import copy
import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anekit
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnx import numpy_helper, parser
from onnx_graphs import session, write
from test_onnx_nodes import array, plain_cases

from command import BINARY, FIXTURES

OURS, THEIRS = "AnekitExecutionProvider", "CPUExecutionProvider"
ON_ENGINE = "runs with 100.0% of its multiply-adds on the engine"
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((256, 512), np.float32)
WEIGHTS = {name: RANDOM.standard_normal((512, 512), np.float32) / 23 for name in ("w", "v")}


class Run:
    """A session on our provider, with what ONNX Runtime's own profile and log say of it."""

    def __init__(self, model, capfd, optimised=True, **settings):
        options = anekit.onnxruntime.session_options(**{"device": "sim"} | settings)
        options.enable_profiling = True
        options.profile_file_prefix = str(model.with_name(f"profile-{id(self)}"))
        options.log_severity_level = 1
        if not optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
        self.reference = session(model)
        self.capfd = capfd
        self.lines = []

    def check(self, inputs, tolerance=5e-3):
        for actual, wanted in zip(
            self.session.run(None, inputs), self.reference.run(None, inputs), strict=True
        ):
            if wanted.dtype.kind == "f":
                allowed = tolerance * np.abs(wanted).max(initial=0)
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=allowed, strict=True)
            else:
                np.testing.assert_array_equal(actual, wanted, strict=True)
        return self

    def log(self, level="IW"):
        self.lines += [line for line in self.capfd.readouterr().err.splitlines() if f"{OURS}]" in line]
        return "\n".join(line for line in self.lines if any(f"[{mark}:" in line for mark in level))

    def nodes(self):
        """How many nodes ran in our provider, and the ops of those that did not."""
        events = json.loads(Path(self.session.end_profiling()).read_text())
        ran = {event["name"]: event["args"] for event in events if "provider" in event.get("args", {})}
        ours = sum(node["provider"] == OURS for node in ran.values())
        return ours, sorted(node["op_name"] for node in ran.values() if node["provider"] == THEIRS)


def parsed(path, text, constants=WEIGHTS):
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "local": 1]> {text}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    onnx.save(model, path / "model.onnx")
    return path / "model.onnx"


@pytest.fixture
def layers(tmp_path):
    return write(
        tmp_path / "layers.onnx", "a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v)", {"x": X}, WEIGHTS
    )


def test_a_whole_graph_runs_on_the_engine_without_a_warning(layers, capfd):
    run = Run(layers, capfd).check({"x": X})
    assert run.session.get_providers() == [OURS, THEIRS] and run.nodes() == (1, [])
    assert "takes 3 of 3 nodes for sim, in 1 part" in run.log() and ON_ENGINE in run.log()
    assert run.log("W") == ""


def test_a_second_session_finds_its_plan_in_the_cache(layers, capfd, tmp_path, monkeypatch):
    def files():
        return {path: path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()}

    monkeypatch.setenv("ANEKIT_CACHE_DIR", str(tmp_path / "cache"))
    Run(layers, capfd, cache=False).check({"x": X})
    assert not files()
    Run(layers, capfd).check({"x": X})
    first = files()
    Run(layers, capfd).check({"x": X})
    assert first and files() == first


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:Exporting aten")
def test_an_encoder_has_one_plan_for_many_lengths(tmp_path, capfd):
    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(FIXTURES / "encoders/bert")

        def forward(self, ids, mask):
            return self.model(input_ids=ids, attention_mask=mask).last_hidden_state

    axes = {0: "batch", 1: "length"}
    example = (torch.ones(2, 5, dtype=torch.long), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]))
    names = {"input_names": ["ids", "mask"], "dynamic_axes": {"ids": axes, "mask": axes}}
    torch.onnx.export(Hidden().eval(), example, tmp_path / "bert.onnx", opset_version=17, **names)
    run = Run(tmp_path / "bert.onnx", capfd)
    # Without padding, only the first four would get a plan.
    for length in range(3, 15):
        run.check({"ids": RANDOM.integers(5, 50, (2, length)), "mask": np.ones((2, length), np.int64)}, 0.02)
    assert run.nodes() == (1, [])
    assert run.log().count("multiply-adds") == 1 and ON_ENGINE in run.log()


def test_a_graph_is_split_at_an_op_that_we_lack(tmp_path, capfd):
    text = """g (float[256, 512] x) => (float[256, 512] y) {
        a = MatMul(x, w)
        [scale] b = ai.onnx.ml.Scaler <offset = [0.5], scale = [2.0]> (a)
        c = MatMul(b, v)
        y = Add(a, c)
    }"""
    run = Run(parsed(tmp_path, text), capfd).check({"x": X})
    assert run.nodes() == (2, ["Scaler"]) and run.log().count(ON_ENGINE) == 2
    assert "leaves ai.onnx.ml.Scaler `scale` to ONNX Runtime: the op ai.onnx.ml.Scaler is not" in run.log("W")


@pytest.mark.parametrize(
    ("rows", "middle", "left", "reason"),
    [
        (256, "s = Cast <to = 8> (a)  b = Cast <to = 1> (s)", ["Cast"] * 2, "the element type string"),
        (256, "d = Cast <to = 11> (a)  e = Sin(d)  b = Cast <to = 1> (e)", ["Cast", "Cast", "Sin"], "double"),
        (
            256,
            "s = SequenceConstruct(a, a)  i = Constant <value_int = 1> ()  b = SequenceAt(s, i)",
            ["SequenceAt", "SequenceConstruct"],
            "`s` is not known to be a tensor",
        ),
        (
            "N",
            """axes = Constant <value_ints = [2]> ()  u = Unsqueeze(a, axes)  f = DFT <inverse = 1> (u)
            b = ReduceMax <keepdims = 0> (f, axes)""",
            ["DFT"],
            "`inverse` is supported only with `onesided`",
        ),
        (256, "r = RandomNormalLike <seed = 3.0> (a)  b = Add(a, r)", ["RandomNormalLike"], "it has a seed"),
    ],
    ids=["strings", "doubles", "sequence", "attribute", "seed"],
)
def test_what_we_cannot_do_with_a_known_op_is_left_too(tmp_path, capfd, rows, middle, left, reason):
    text = f"g (float[{rows}, 512] x) => (float[M, 512] y) {{ a = MatMul(x, w)  {middle}  y = MatMul(b, v) }}"
    run = Run(parsed(tmp_path, text), capfd, optimised=False, placement="engine").check({"x": X})
    assert run.nodes() == (2, left) and reason in run.log("W")


def test_a_size_that_depends_on_data_splits_no_part_and_is_left_at_an_end(tmp_path, capfd):
    text = """g (float[N, 512] x, bool[N] keep) => (float[M, 512] y, int64[1, K] y_places) {
        a = MatMul(x, w)
        b = Compress <axis = 0> (a, keep)
        y = MatMul(b, v)
        y_places = NonZero(keep)
    }"""
    run = Run(parsed(tmp_path, text), capfd).check({"x": X, "keep": X[:, 0] > 0})
    assert run.nodes() == (1, ["NonZero"]) and ON_ENGINE in run.log()
    assert "a size that depends on data" in run.log("I") and run.log("W") == ""


def test_noise_between_products_is_new_in_each_call_and_each_session(tmp_path, capfd):
    text = "a = MatMul(x, w)  r = RandomNormalLike(a)  y = MatMul(r, same)"
    constants = {"w": WEIGHTS["w"], "same": np.eye(512, dtype=np.float32)}
    runs = [Run(write(tmp_path / "noise.onnx", text, {"x": X}, constants), capfd) for _ in range(2)]
    draws = [run.session.run(None, {"x": X})[0].ravel() for run in [*runs, runs[0]]]
    np.testing.assert_allclose(np.cov(draws), np.eye(3), atol=0.03)
    assert [run.nodes() for run in runs] == [(1, [])] * 2


def test_the_branches_and_bodies_of_control_flow_are_taken(tmp_path, capfd):
    text = """g (float[256, 512] x, bool c, int64 n) => (float[256, 512] y) {
        a = If(c) <
            then_branch = one () => (float[256, 512] p) { p = MatMul(x, w) },
            else_branch = other () => (float[256, 512] q) { q = MatMul(x, v) }
        >
        y = Loop(n, "", a) <body = body (int64 i, bool go, float[N, 512] h) => (bool on, float[N, 512] r) {
            on = Identity(go)
            m = MatMul(h, v)
            r = Add(m, x)
        }>
    }"""
    run = Run(parsed(tmp_path, text), capfd)
    for choice in (True, False):
        run.check({"x": X, "c": np.array(choice), "n": np.array(3)})
    ours, theirs = run.nodes()
    assert ours == 3 and "MatMul" not in theirs and run.log().count(ON_ENGINE) == 3
    assert "nodes inside Loop for sim" in run.log() and run.log("W") == ""


def test_a_function_is_taken_unless_onnx_runtime_has_yet_to_inline_it(tmp_path, capfd):
    text = """g (float[256, 512] x) => (float[256, 512] y) {
        a = local.layer(x, w)
        items = SequenceConstruct(a)
        mapped = SequenceMap(items) <body = body (float[256, 512] p) => (float[256, 512] q) {
            q = MatMul(p, v)
        }>
        y = ConcatFromSequence <axis = 0> (mapped)
    }
    <domain: "local", opset_import: ["": 21]>
    layer (p, weight) => (q) { m = MatMul(p, weight)  q = Relu(m) }"""
    ours, theirs = Run(parsed(tmp_path, text), capfd).check({"x": X}).nodes()
    assert ours == 2 and not {"MatMul", "Relu"} & set(theirs)


def test_a_quantised_weight_stays_a_constant_after_a_split(tmp_path, capfd):
    text = """g (float[256, 512] x) => (float[256, 512] y) {
        u = DequantizeLinear(codes, step)
        a = MatMul(x, w)
        b = Softsign(a)
        y = MatMul(b, u)
    }"""
    weights = {
        "w": WEIGHTS["w"],
        "codes": RANDOM.integers(-99, 99, (512, 512), np.int8),
        "step": np.float32(0.01),
    }
    run = Run(parsed(tmp_path, text, weights), capfd, exclude_ops=["Softsign"]).check({"x": X})
    assert run.nodes() == (2, ["Softsign"]) and "`exclude_ops` names it" in run.log()
    assert "starts at `u`" in run.log() and "starts at `a`" in run.log()


def test_many_small_quantised_layers_gain_together(tmp_path, capfd):
    layer = """u{i} = DequantizeLinear(codes, step)  c{i} = Conv <pads = [1, 1, 1, 1]> (x{i}, u{i})
        q{i} = QuantizeLinear(c{i}, step)  x{next} = DequantizeLinear(q{i}, step)  """
    text = "".join(layer.format(i=i, next=i + 1) for i in range(12)) + "y = Relu(x12)"
    codes = np.zeros((32, 32, 3, 3), np.int8)
    codes[range(32), range(32), 1, 1] = 8
    inputs = {"x0": RANDOM.integers(0, 200, (1, 32, 28, 28)).astype(np.float32) / 8}
    model = write(tmp_path / "qdq.onnx", text, inputs, {"codes": codes, "step": np.float32(1 / 8)})
    run = Run(model, capfd).check(inputs)
    assert run.nodes() == (1, []) and ON_ENGINE in run.log()


def test_an_initializer_can_still_be_overridden_and_external_data_is_read(tmp_path, capfd):
    text = """g (float[256, 512] x, float[512, 512] v) => (float[256, 512] y) {
        a = MatMul(x, w)
        y = MatMul(a, v)
    }"""
    path = parsed(tmp_path, text)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    assert Run(path, capfd).check({"x": X}).check({"x": X, "v": -WEIGHTS["w"]}).nodes() == (1, [])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("y = Relu(x)", "no product or convolution is among them"),
        ("y = MatMul(x, x)", "too little work to repay a dispatch"),
    ],
)
def test_what_gains_nothing_is_only_taken_on_request(tmp_path, capfd, text, reason):
    inputs = {"x": X[:8, :8].copy()}
    model = write(tmp_path / "small.onnx", text, inputs, {})
    left = Run(model, capfd).check(inputs)
    assert left.nodes()[0] == 0 and f"{reason}; `placement=engine` takes them" in left.log("W")
    taken = Run(model, capfd, placement="engine").check(inputs)
    assert taken.nodes() == (1, []) and ON_ENGINE in taken.log()


def test_without_an_engine_only_a_named_device_takes_anything(layers, capfd):
    run = Run(layers, capfd, device=None).check({"x": X})
    assert run.nodes()[0] == 0 and "keeps the whole graph, using cpu: the Neural Engine needs" in run.log("W")
    assert Run(layers, capfd, device="cpu").check({"x": X}, 1e-5).nodes() == (1, [])
    with pytest.raises(Exception, match=r"needs an Apple silicon Mac.*use `device=cpu`"):
        Run(layers, capfd, device="ane")


def test_the_guard_repairs_or_warns(tmp_path, capfd):
    inputs = {"x": X, "offset": np.float32([30000])}
    text = "a = MatMul(x, w)  up = Add(a, offset)  y = Sub(up, offset)"
    model = write(tmp_path / "offset.onnx", text, inputs, {"w": WEIGHTS["w"]})
    assert "goes wrong" not in Run(model, capfd).check(inputs).log()
    forced = Run(model, capfd, placement="engine")
    for _ in range(3):
        forced.session.run(None, inputs)
    assert forced.log("W").count("goes wrong at sub `y`; drop `placement=engine`") == 1
    with pytest.raises(AssertionError):
        Run(model, capfd, guard="off", placement="engine").check(inputs)


def test_threads_share_a_session(layers, capfd):
    run = Run(layers, capfd, device="cpu")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda shift: run.check({"x": X + np.float32(shift / 8)}, 1e-5), range(16)))
    assert run.nodes() == (1, [])


def test_a_bad_input_is_an_error_and_the_session_goes_on(tmp_path, capfd):
    text = "g (int64[N] ids) => (float[N, 512] y) { rows = Gather(w, ids)  y = MatMul(rows, v) }"
    run = Run(parsed(tmp_path, text), capfd)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match=r"anekit: .*512"):
        run.session.run(None, {"ids": np.array([512])})
    run.check({"ids": np.array([3, -1])}).check({"ids": np.zeros(0, np.int64)})
    assert run.nodes() == (1, [])


def test_a_bad_option_is_refused_at_once(layers):
    with pytest.raises(TypeError, match="no option `shapes`; the options are device"):
        anekit.onnxruntime.session_options(shapes={"x": (1, 2)})
    with pytest.raises(anekit.InputError, match="use one of auto, ane, sim, cpu"):
        anekit.onnxruntime.session_options(device="gpu")
    with pytest.raises(anekit.InputError, match="`threads` must be from 1"):
        anekit.onnxruntime.session_options(threads=0)
    with pytest.raises(anekit.InputError, match="`SoftMax`, which anekit never takes"):
        anekit.onnxruntime.session_options(exclude_ops="com.microsoft.Gelu, SoftMax")
    with pytest.raises(TypeError, match="name each setting"):
        anekit.onnxruntime.session_options("sim")
    for key, words in [
        (f"ep.{OURS.lower()}.devise", "no option `devise`"),
        ("ep.context_enable", "EPContext"),
    ]:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry(key, "1")
        assert anekit.onnxruntime.session_options(options, device="cpu") is options
        with pytest.raises(Exception, match=words):
            onnxruntime.InferenceSession(layers, options, enable_fallback=False)
    declared = ", ".join(anekit.onnxruntime.Settings.__annotations__)
    with pytest.raises(TypeError, match=f"the options are {declared}$"):
        anekit.onnxruntime.session_options(nothing=1)


def in_a_new_process(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    finished = subprocess.run(command, cwd=Path(anekit.__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_the_package_neither_imports_onnx_runtime_nor_hides_it():
    program = """import sys
from anekit import *
print("onnxruntime" in sys.modules, "onnxruntime" in globals(), "anekit.onnxruntime" in sys.modules)"""
    assert in_a_new_process(program) == "False False True\n"


def test_the_library_of_its_own_can_be_registered_and_taken_away(layers):
    program = """import sys, numpy, onnxruntime
for _ in range(2):
    onnxruntime.register_execution_provider_library("any name", sys.argv[1])
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(onnxruntime.get_ep_devices()[1:], {"device": "sim"})
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(sys.argv[2], options)
    print(session.run(None, {"x": numpy.ones((256, 512), "f")})[0].max())
    del session, options
    onnxruntime.unregister_execution_provider_library("any name")"""
    printed = in_a_new_process(program, Path(BINARY).with_name("libanekit_onnxruntime.so"), layers)
    right = session(layers).run(None, {"x": np.ones_like(X)})[0].max()
    np.testing.assert_allclose(np.float32(printed.split()), [right] * 2, rtol=5e-3)


def test_an_older_onnx_runtime_is_refused_before_its_arguments_are_read():
    # A mock of version 1.22, whose table starts with `CreateStatus`.
    program = """import sys
from ctypes import *
create_status = CFUNCTYPE(c_size_t, c_int, c_char_p)(lambda code, message: print(message.decode()) or 7)
table, version = pointer(create_status), create_string_buffer(b"1.22.1")
get_api = CFUNCTYPE(c_void_p, c_uint32)(lambda wanted: addressof(table.contents) if wanted <= 22 else None)
get_version = CFUNCTYPE(c_void_p)(lambda: addressof(version))
base = (c_void_p * 2)(cast(get_api, c_void_p), cast(get_version, c_void_p))
print(CDLL(sys.argv[1]).CreateEpFactories(None, base, None, None, None, None))"""
    printed = in_a_new_process(program, anekit.onnxruntime.get_library_path())
    assert printed == "anekit needs ONNX Runtime 1.24 or later, and this is 1.22.1; upgrade it\n7\n"


def outcome_of(case, is_flexible):
    model = copy.deepcopy(case.model)
    model.ir_version = min(model.ir_version, 11)
    for port in [*model.graph.input, *model.graph.output] if is_flexible else []:
        for dim in port.type.tensor_type.shape.dim:
            dim.ClearField("dim_value")
    inputs, wanted = case.data_sets[0]
    inputs = {port.name: array(value) for port, value in zip(model.graph.input, inputs, strict=True)}

    def run(options):
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        loaded = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
        return loaded.run(None, inputs), {
            part.ep_name for part in loaded.get_provider_graph_assignment_info()
        }

    try:
        run(onnxruntime.SessionOptions())
    except Exception:
        return "beyond ONNX Runtime"
    try:
        outputs, providers = run(
            anekit.onnxruntime.session_options(device="cpu", placement="engine", threads=1)
        )
    except Exception as error:
        return "refused" if "name the op in `exclude_ops`" in str(error) else f"{case.name} fails"
    if providers != {OURS}:
        return "left"
    for actual, right in zip(outputs, map(array, wanted), strict=True):
        if actual.shape != right.shape or not np.allclose(
            actual, right, case.rtol, case.atol, equal_nan=True
        ):
            return f"{case.name} is wrong"
    return "taken"


@pytest.mark.parametrize("is_flexible", [False, True], ids=["fixed", "flexible"])
def test_each_node_test_of_onnx_is_right_or_left(is_flexible, figure):
    outcomes = Counter(outcome_of(case, is_flexible) for case in plain_cases())
    figure(str(dict(outcomes)))
    # Two limits depend on the data: a `Pad` that removes more than there is, and a pool's overhang.
    assert outcomes.pop("taken") >= 900 and outcomes.pop("refused") <= 2
    assert set(outcomes) == {"left", "beyond ONNX Runtime"}
