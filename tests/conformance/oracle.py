"""What each MIL op means, in PyTorch and in double precision."""

import numpy as np
import torch
import torch.nn.functional as F

from mil_writer import Weight


def conv(x, weight, bias=None, strides=1, pad_type="valid", pad=None, dilations=1, groups=1):
    if pad_type == "custom":
        # MIL lists the first axis first, and PyTorch the last.
        x = F.pad(x, np.reshape(pad, (-1, 2))[::-1].ravel().tolist())
    padding = "same" if pad_type == "same" else "valid"
    return {3: F.conv1d, 4: F.conv2d}[x.ndim](x, weight, bias, strides, padding, dilations, groups)


def max_pool(x, kernel_sizes, strides, pad_type="valid", pad=(0, 0, 0, 0)):
    return F.max_pool2d(x, kernel_sizes, strides, pad[::2])


def avg_pool(
    x, kernel_sizes, strides, pad_type="valid", pad=(0, 0, 0, 0), exclude_padding_from_average=False
):
    return F.avg_pool2d(
        x, kernel_sizes, strides, pad[::2], count_include_pad=not exclude_padding_from_average
    )


def scatter(data, indices, updates, axis, mode):
    assert mode == "add"
    return data.index_add(axis, torch.from_numpy(indices), updates)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), torch.from_numpy(targets).long().flatten(), ignore_index=-1)


def gelu(x, mode="EXACT"):
    if mode == "SIGMOID_APPROXIMATION":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate={"EXACT": "none", "TANH_APPROXIMATION": "tanh"}[mode])


def slice_by_index(x, begin, end, stride, begin_mask=None, end_mask=None, squeeze_mask=None):
    masks = [mask or [False] * x.ndim for mask in (begin_mask, end_mask, squeeze_mask)]
    index = [
        start if squeezed else slice(None if open_start else start, None if open_stop else stop, step)
        for start, stop, step, open_start, open_stop, squeezed in zip(begin, end, stride, *masks, strict=True)
    ]
    return x.numpy()[tuple(index)]


def slice_by_size(x, begin, size):
    return x[tuple(slice(at, None if n == -1 else at + n) for at, n in zip(begin, size, strict=True))]


def crop(x, crop_height, crop_width):
    return F.pad(x, [-margin for margin in crop_width + crop_height])


def concat(values, axis, interleave=False):
    return torch.stack(values, axis + 1).flatten(axis, axis + 1) if interleave else torch.cat(values, axis)


def matmul(x, y, transpose_x=False, transpose_y=False):
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def reduction(function):
    return lambda x, axes=None, keep_dims=False: function(x, axes or list(range(x.ndim)), keep_dims)


def norm(function):
    def normalise(x, axes, epsilon=1e-5, **affine):
        last = list(range(-len(axes), 0))
        moved = x.movedim(axes, last)
        weights = [affine[name] for name in ("gamma", "beta") if name in affine]
        return function(moved, moved.shape[-len(axes) :], *weights, eps=epsilon).movedim(last, axes)

    return normalise


def unary(function):
    return lambda x: function(x)


def binary(function):
    return lambda x, y: function(x, torch.as_tensor(y))


OPS = {
    **{name: unary(getattr(torch, name)) for name in ["abs", "square", "sqrt", "exp", "sin", "cos", "erf"]},
    **{name: unary(getattr(F, name)) for name in ["tanh", "relu", "sigmoid", "silu", "softplus", "softsign"]},
    **{name: binary(getattr(torch, name)) for name in ["add", "sub", "mul", "pow", "maximum", "minimum"]},
    "real_div": binary(torch.div),
    "identity": lambda x: x,
    "cast": lambda x, dtype: x.trunc() if dtype == "int32" else x,
    "rsqrt": lambda x, epsilon=1e-12: torch.rsqrt(x + epsilon),
    "inverse": lambda x, epsilon=1e-4: 1 / (x + epsilon),
    "log": lambda x, epsilon=1e-45: torch.log(x + epsilon),
    "gelu": gelu,
    "reshape": lambda x, shape: x.reshape(shape),
    "expand_dims": lambda x, axes: np.expand_dims(x.numpy(), axes),
    "squeeze": lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(),
    "transpose": lambda x, perm: x.permute(perm),
    "slice_by_size": slice_by_size,
    "slice_by_index": slice_by_index,
    "crop": crop,
    "concat": concat,
    "gather": lambda x, indices, axis=0: np.take(x.numpy(), indices, axis),
    "linear": lambda x, weight, bias=None: F.linear(x, weight, bias),
    "matmul": matmul,
    "conv": conv,
    "max_pool": max_pool,
    "avg_pool": avg_pool,
    "scatter": scatter,
    "cross_entropy": cross_entropy,
    "reduce_sum": reduction(torch.sum),
    "reduce_mean": reduction(torch.mean),
    "reduce_max": reduction(torch.amax),
    "reduce_min": reduction(torch.amin),
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "layer_norm": norm(F.layer_norm),
    "rms_norm": norm(F.rms_norm),
}


def widened(value):
    if isinstance(value, tuple):
        return tuple(map(widened, value))
    if isinstance(value, Weight):
        value = value.array
    is_float_array = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return torch.from_numpy(value.astype(np.float64)) if is_float_array else value


def evaluate(op, arguments):
    result = OPS[op](**{name: widened(value) for name, value in arguments.items()})
    return result.numpy() if isinstance(result, torch.Tensor) else result


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)
