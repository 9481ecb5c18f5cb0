"""Products a second on the simulator, for the convolutions of ResNet-50 and a large matmul."""

import tempfile
from pathlib import Path

import numpy as np

from measuring import measure, parse_arguments, spread

# The op, its operands' shapes, the result's, and the products in each sum.
WORKLOADS = {
    "matmul, 1024 cubed": ("matmul(x = x, y = w)", [1024, 1024], [1024, 1024], [1024, 1024], 1024),
    "conv 1x1, 256 to 64 at 56x56": (
        "conv(x = x, weight = w)",
        [1, 256, 56, 56],
        [64, 256, 1, 1],
        [1, 64, 56, 56],
        256,
    ),
    "conv 3x3, 256 to 256 at 14x14": (
        'conv(x = x, weight = w, pad_type = string("same"))',
        [1, 256, 14, 14],
        [256, 256, 3, 3],
        [1, 256, 14, 14],
        2304,
    ),
}


def billions_a_second(binary: Path, threads: int, name: str) -> float:
    call, *shapes, depth = WORKLOADS[name]
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        program, inputs = Path(folder, "model.mil"), Path(folder, "inputs.npz")
        x, w, y = (f"tensor<fp16, {shape}>" for shape in shapes)
        function = f"func main<ios18>({x} x, {w} w) {{ {y} y = {call}; }} -> (y);"
        program.write_text(f"program(1.3) {{ {function} }}")
        left, right = (generator.standard_normal(shape).astype(np.float16) for shape in shapes[:2])
        np.savez(inputs, x=left, w=right)
        command = [str(binary), "run", str(program), "--input", str(inputs), "--json"]
        command += ["--output", str(Path(folder, "outputs.npz")), "--as-is", "--device", "sim"]
        command += ["--repeat", "9", "--threads", str(threads)]
        return float(np.prod(shapes[2]) * depth / measure(command).result["median_ms"] / 1e6)


def main() -> None:
    arguments = parse_arguments(__doc__)
    for name in WORKLOADS:
        rates = [
            billions_a_second(arguments.anekit, arguments.threads, name) for _ in range(arguments.rounds)
        ]
        print(f"{name}: {spread(rates, 1)} billion products a second")


if __name__ == "__main__":
    main()
