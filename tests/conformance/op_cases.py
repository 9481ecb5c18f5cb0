"""A use of each op for coremltools to build, with what PyTorch gives where coremltools cannot compute it."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

generator = np.random.default_rng(0)


@dataclass
class Input:
    """An operand that is given at run time. Any other is a constant."""

    array: np.ndarray


@dataclass
class Case:
    op: str
    arguments: dict
    # None leaves the answer to coremltools' value inference.
    expected: object


def normal(*shape):
    return generator.standard_normal(shape).astype(np.float16).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def case(op, expected=None, **arguments):
    return Case(op, arguments, expected)


T = torch.from_numpy
A, B, VOLUME, LINE = normal(2, 4, 6, 6), normal(4, 1, 6), normal(2, 4, 5, 6, 7), normal(2, 4, 9)
UNIT, CHANNELS = np.tanh(A).astype(np.float16).astype(np.float32) * 0.875, normal(4)
# Past 2^24, where a detour through fp32 would show.
WHOLE, DIVISORS = ints(2**30 + 1, -(2**24) - 1, 7, -7, 0), ints(3, 5, -2, 2, 9)
X, MASK, OTHER_MASK = Input(A), Input(A > 0), Input(B > 0)


def elementwise():
    halves = Input(np.round(4 * A) / 2)
    yield from (
        case(op, x=Input(UNIT)) for op in ["acos", "asin", "atan", "atanh", "cosh", "sinh", "tan", "exp2"]
    )
    yield from (case(op, x=halves) for op in ["ceil", "floor", "round", "sign"])
    comparisons = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
    yield from (case(op, x=halves, y=Input(np.round(B))) for op in comparisons)
    yield from (case(op, x=halves, y=np.float32(-0.75)) for op in ["floor_div", "mod"])
    for op in ["add", "sub", "floor_div", "mod", "maximum", "minimum", "less"]:
        yield case(op, x=Input(WHOLE), y=Input(DIVISORS))
    yield case("mul", x=Input(WHOLE[1:]), y=Input(DIVISORS[1:]))
    yield case("pow", x=Input(DIVISORS), y=Input(ints(19, 13, 3, 0, 9)))
    yield from (case(f"logical_{op}", x=MASK, y=OTHER_MASK) for op in ["and", "or", "xor"])
    yield case("logical_not", x=MASK)
    yield case("select", cond=OTHER_MASK, a=X, b=np.float32(2))
    yield case("relu6", x=Input(8 * A))
    yield from (case(op, x=X, alpha=0.25) for op in ["elu", "leaky_relu", "threshold", "thresholded_relu"])
    for op in ["clip", "clamped_relu", "linear_activation", "scaled_tanh", "sigmoid_hard"]:
        yield case(op, x=X, alpha=0.25, beta=0.5)
    yield case("prelu", F.prelu(T(A), T(CHANNELS)), x=X, alpha=CHANNELS)
    yield case("softplus_parametric", x=X, alpha=CHANNELS, beta=normal(4))


def reductions():
    for op in ["l1_norm", "l2_norm", "log_sum", "log_sum_exp", "prod", "sum_square"]:
        yield case(f"reduce_{op}", x=Input(np.abs(A)), axes=[-1], keep_dims=op == "prod")
    yield case("reduce_sum", x=Input(WHOLE), keep_dims=True)
    yield from (case(op, x=X, axis=1) for op in ["reduce_argmax", "reduce_argmin"])
    yield case("cumsum", x=Input(WHOLE), axis=0)
    yield case("cumsum", T(A).flip(2).cumsum(2).flip(2) - T(A), x=X, axis=2, exclusive=True, reverse=True)
    yield case("argsort", x=X, axis=1)
    yield from (case("topk", x=X, k=3, axis=2, ascending=ascending) for ascending in [False, True])
    mean, variance, beta = normal(4), np.abs(normal(4)) + 0.5, normal(4)
    expected = F.batch_norm(T(A), T(mean), T(variance), T(CHANNELS), T(beta), eps=0.25)
    yield case(
        "batch_norm", expected, x=X, mean=mean, variance=variance, gamma=CHANNELS, beta=beta, epsilon=0.25
    )
    yield case(
        "instance_norm",
        F.instance_norm(T(A), weight=T(CHANNELS), bias=T(beta)),
        x=X,
        gamma=CHANNELS,
        beta=beta,
    )
    yield case("l2_norm", x=X, epsilon=8.0)
    for size in [2, 3]:
        expected = F.local_response_norm(T(A), size, 0.5, 0.75, 2.0)
        yield case("local_response_norm", expected, x=X, size=size, alpha=0.5, beta=0.75, k=2.0)


def windows():
    for x in [LINE, A, VOLUME]:
        axes = x.ndim - 2
        strides, dilations, margins = [2, 1, 3][:axes], [1, 2, 1][:axes], [1, 0, 1][:axes]
        geometry = {
            "x": Input(x),
            "strides": strides,
            "pad_type": "custom",
            "pad": np.repeat(ints(*margins), 2),
        }
        weight, bias = normal(6, 2, *[3, 2, 2][:axes]), normal(6)
        expected = getattr(F, f"conv{axes}d")(T(x), T(weight), T(bias), strides, margins, dilations, 2)
        yield case("conv", expected, weight=weight, bias=bias, dilations=dilations, groups=2, **geometry)
        weight = normal(4, 3, *[3, 2, 2][:axes])
        for extra in [[0] * axes, [1, 0, 2][:axes]]:
            transposed = getattr(F, f"conv_transpose{axes}d")
            expected = transposed(T(x), T(weight), T(bias), strides, margins, extra, 2, dilations)
            stated = {"output_shape": list(expected.shape)} if any(extra) else {}
            yield case(
                "conv_transpose",
                expected,
                weight=weight,
                bias=bias,
                dilations=dilations,
                groups=2,
                **geometry,
                **stated,
            )
        sizes = [4, 2, 3][:axes]
        for ceil_mode in [False, True][: 1 if axes == 3 else 2]:
            pool = {"kernel_sizes": sizes, "ceil_mode": ceil_mode, **geometry}
            yield case(
                "max_pool",
                getattr(F, f"max_pool{axes}d")(T(x), sizes, strides, margins, ceil_mode=ceil_mode),
                **pool,
            )
            for skips in [False, True]:
                expected = getattr(F, f"avg_pool{axes}d")(T(x), sizes, strides, margins, ceil_mode, not skips)
                yield case("avg_pool", expected, exclude_padding_from_average=skips, **pool)
    yield case(
        "l2_pool", F.lp_pool2d(T(A), 2, [3, 2], 2), x=X, kernel_sizes=[3, 2], strides=[2, 2], pad_type="valid"
    )


def resizing():
    factors, sizes = (
        {"scale_factor_height": 2, "scale_factor_width": 3},
        {"target_size_height": 4, "target_size_width": 11},
    )
    yield case("upsample_nearest_neighbor", F.interpolate(T(A), [12, 18]), x=X, **factors)
    yield case("resize_nearest_neighbor", F.interpolate(T(A), [4, 11], mode="nearest-exact"), x=X, **sizes)
    for aligned, mode in [(True, "STRICT_ALIGN_CORNERS"), (False, "UNALIGN_CORNERS")]:
        large, odd = (
            F.interpolate(T(A), size, mode="bilinear", align_corners=aligned) for size in ([12, 18], [4, 11])
        )
        yield case("upsample_bilinear", large, x=X, align_corners=aligned, **factors)
        yield case("resize_bilinear", odd, x=X, sampling_mode=mode, **sizes)
        yield case("resize", odd, x=X, shape=[1, 4, 11], resized_dims=np.uint32(2), sampling_mode=mode)
    # The grids that MIL's reference lists for these modes.
    ramp = Input(np.float32([[[0, 1]]]))
    for mode, grid in [("DEFAULT", [0, 0.4, 0.8, 1, 1]), ("OFFSET_CORNERS", [0.1, 0.3, 0.5, 0.7, 0.9])]:
        yield case("resize_bilinear", np.float32([[grid]]), x=ramp, target_size_width=5, sampling_mode=mode)
    grid, matrix = normal(2, 3, 5, 2), normal(2, 6)
    fixed = {"x": X, "padding_value": 0.0, "coordinates_mode": "normalized_minus_one_to_one"}
    for mode, padding, aligned in [
        ("bilinear", "constant", False),
        ("nearest", "border", True),
        ("bilinear", "reflection", True),
    ]:
        expected = F.grid_sample(T(A), T(grid), mode, padding.replace("constant", "zeros"), aligned)
        yield case(
            "resample",
            expected,
            coordinates=Input(grid),
            sampling_mode=mode,
            padding_mode=padding,
            align_corners=aligned,
            **fixed,
        )
    expected = F.grid_sample(
        T(A), F.affine_grid(T(matrix).view(2, 2, 3), [2, 4, 3, 5], True), align_corners=True
    )
    fixed |= {"sampling_mode": "bilinear", "padding_mode": "constant", "align_corners": True}
    yield case("affine", expected, transform_matrix=Input(matrix), output_height=3, output_width=5, **fixed)


def layout():
    yield case("split", x=X, num_splits=2, axis=1)
    yield case("split", x=X, split_sizes=[1, 3, 2], axis=-1)
    yield case("stack", values=[X, Input(UNIT)], axis=2)
    yield case("reverse", x=X, axes=[1, -1])
    yield case("flatten2d", x=X, axis=2)
    yield case("reshape", A.reshape(1, 8, 6, 6), x=X, shape=[1, -1, 0, 0])
    references = {"ref_tensors": [Input(B), Input(normal(9, 2, 36))], "begins": [0, 1], "ends": [2, 0]}
    yield case("reshape_like", A.reshape(4, 1, 2, 36), x=X, end_masks=[False, True], **references)
    deep = normal(2, 8, 3, 5)
    yield case("pixel_shuffle", F.pixel_shuffle(T(deep), 2), x=Input(deep), upscale_factor=2)
    yield case("pixel_unshuffle", F.pixel_unshuffle(T(A), 3), x=X, downscale_factor=np.uint32(3))
    # As ONNX's documentation and TensorFlow's spell these four.
    wide = deep.reshape(2, 2, 2, 2, 3, 5).transpose(0, 3, 4, 1, 5, 2).reshape(2, 2, 6, 10)
    yield case("depth_to_space", wide, x=Input(deep), block_size=2)
    yield case("space_to_depth", deep, x=Input(wide), block_size=2)
    padded, margins = np.pad(A, [(0, 0), (0, 0), (1, 1), (0, 3)]), ints([1, 1], [0, 3])
    batched = np.concatenate([padded[..., row::2, column::3] for row in range(2) for column in range(3)])
    yield case("space_to_batch", batched, x=X, block_shape=[2, 3], paddings=margins)
    yield case("batch_to_space", A, x=Input(batched), block_shape=[2, 3], crops=margins)
    yield from (
        case("pad", x=X, pad=[1, 2, 3, 0], mode=mode, constant_val=1.5)
        for mode in ["constant", "reflect", "replicate"]
    )
    yield case("tile", x=Input(B), reps=[2, 3, 1])
    yield case("sliding_windows", T(A).unfold(2, 3, 2).transpose(3, 4), x=X, axis=2, size=3, stride=2)
    yield case("band_part", x=X, lower=1, upper=2)
    flipped = np.concatenate([np.concatenate([A[:1, :, 3::-1], A[:1, :, 4:]], 2), A[1:, :, ::-1]])
    yield case("reverse_sequence", flipped, x=X, lengths=Input(ints(4, 6)), seq_axis=2)
    yield case(
        "slice_update",
        x=X,
        update=Input(normal(2, 2, 6, 3)),
        begin=[0, 1, 0, 0],
        end=[2, 3, 6, 6],
        stride=[1, 1, 1, 2],
    )
    yield case("slice_by_size", A[:, 1:3, :, 2:5], x=X, begin=Input(ints(0, 1, 0, 2)), size=[2, 2, 6, 3])


def indexing():
    picks, rows = generator.integers(0, 6, (2, 4, 3, 6)).astype(np.int32), ints([3, 0, 3], [1, 2, 0])
    yield case(
        "gather",
        np.stack([A[item][:, rows[item]] for item in range(2)]),
        x=X,
        indices=Input(rows),
        axis=2,
        batch_dims=1,
    )
    yield case("gather_along_axis", x=X, indices=Input(picks), axis=2)
    points = ints([1, 3], [0, 2], [1, 0])
    yield case("gather_nd", A[points[:, 0], points[:, 1]], x=X, indices=Input(points))
    yield case("gather_nd", A[[0, 1], [1, 0], [3, 2]], x=X, indices=Input(points[:2]), batch_dims=1)
    updates = normal(*picks.shape)
    for mode, reduce in [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin")]:
        expected = T(A).scatter_reduce(2, T(picks).long(), T(updates), reduce)
        yield case(
            "scatter_along_axis",
            expected,
            data=X,
            indices=Input(picks),
            updates=Input(updates),
            axis=2,
            mode=mode,
        )
    expected = T(A).index_copy(2, torch.tensor([5, 0, 2]), T(updates))
    yield case(
        "scatter",
        expected,
        data=X,
        indices=Input(ints(5, 0, 2)),
        updates=Input(updates),
        axis=2,
        mode="update",
    )
    planes = normal(3, 6, 6)
    expected = T(A).index_put(tuple(T(points).long().T), -T(planes), accumulate=True)
    yield case("scatter_nd", expected, data=X, indices=Input(points), updates=Input(planes), mode="sub")
    expected = F.one_hot(T(rows).long(), 5).transpose(1, 2) * 3.0 - 1
    yield case(
        "one_hot", expected, indices=Input(rows), one_hot_vector_size=5, axis=1, on_value=2.0, off_value=-1.0
    )
    yield case("shape", x=X)
    yield case("fill", shape=[2, 3], value=1.5)
    yield case("fill_like", ref_tensor=X, value=7)
    yield case("range_1d", start=10, end=-3, step=-4)
    yield case("non_zero", x=np.float32([[0, 2, 0], [3, 0, 4]]))


def products():
    left, right = normal(2, 3, 4, 5), normal(2, 5, 4, 6)
    yield case(
        "einsum",
        np.einsum("nchw,nwhu->nchu", left, right),
        values=[Input(left), Input(right)],
        equation="nchw,nwhu->nchu",
    )
    yield case("matmul", x=Input(WHOLE[None, 1:]), y=Input(DIVISORS[1:, None]))
    for mask in [normal(6, 6), np.tri(6, dtype=bool)]:
        expected = F.scaled_dot_product_attention(T(A), T(UNIT), T(A), T(mask))
        yield case(
            "scaled_dot_product_attention", expected, query=X, key=Input(UNIT), value=X, attn_mask=mask
        )


def recurrent():
    torch.manual_seed(0)
    x, h, c = normal(5, 2, 3), normal(2, 2, 4), normal(2, 2, 4)

    def parameter(layer, name, order):
        """MIL orders the gates in its own way."""
        return (
            getattr(layer, name)
            .detach()
            .numpy()
            .reshape(len(order), 4, -1)[order]
            .reshape(4 * len(order), -1)
        )

    def weights(layer, order, suffix="", ours=""):
        biases = [parameter(layer, f"bias_{part}_l0{suffix}", order).ravel() for part in ["ih", "hh"]]
        matrices = {
            f"weight_{part}{ours}": parameter(layer, f"weight_{part}_l0{suffix}", order)
            for part in ["ih", "hh"]
        }
        return matrices | {f"bias{ours}": sum(biases)}, biases

    def side_by_side(state):
        return np.concatenate(list(state), 1)

    layer = torch.nn.LSTM(3, 4, bidirectional=True).requires_grad_(False)
    sequence, last = layer(T(x), (T(h), T(c)))
    both = weights(layer, [0, 1, 3, 2])[0] | weights(layer, [0, 1, 3, 2], "_reverse", "_back")[0]
    states = {"initial_h": Input(side_by_side(h)), "initial_c": Input(side_by_side(c))}
    expected = [sequence, *(side_by_side(state.numpy()) for state in last)]
    yield case(
        "lstm", expected, x=Input(x), direction="bidirectional", output_sequence=True, **states, **both
    )
    layer = torch.nn.GRU(3, 4).requires_grad_(False)
    (sequence, last), (given, biases) = layer(T(x), T(h[:1])), weights(layer, [0, 2, 1])
    given |= {"input_bias": biases[0], "bias": biases[1], "reset_after": True, "output_sequence": True}
    yield case("gru", [sequence, last[0]], x=Input(x), initial_h=Input(h[0]), **given)
    layer = torch.nn.RNN(3, 4).requires_grad_(False)
    last = layer(T(x).flip(0), T(h[:1]))[1]
    yield case(
        "rnn",
        [last, last[0]],
        x=Input(x),
        initial_h=Input(h[0]),
        direction="reverse",
        **weights(layer, [0])[0],
    )


FAMILIES = [elementwise, reductions, windows, resizing, layout, indexing, products, recurrent]
CASES = [each for family in FAMILIES for each in family()]
