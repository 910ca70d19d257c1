"""A convolution as a dense layer over its windows. XNNPACK has no 4-bit convolution, and LiteRT's own is slow."""

from collections.abc import Sequence

from coldchain.graph import ops
from coldchain.graph.ir import Node, Value
from coldchain.targets.tflite import tensors
from coldchain.targets.tflite.builtins import ACTIVATION, SAME

MOST_NUMBERS = 2**23  # in an image's windows, which are all in memory at once
WIDEST = 5  # XNNPACK joins no more tensors


def is_possible(convolution: Node) -> bool:
    (_, *sides, channels), (_, *window, _) = convolution.inputs[0].shape, convolution.inputs[1].fixed_shape or ()
    if window == [1, 1] and (convolution.attrs["strideH"], convolution.attrs["strideW"]) == (1, 1):
        return True
    height, width = convolution.output.shape[1:3]
    if None in sides or not (height and width and channels):
        return False
    return max(window) <= WIDEST and height * width * window[0] * window[1] * channels <= MOST_NUMBERS


def as_dense(convolution: Node, operands: Sequence[Value], options: dict[str, object]) -> Value:
    x, kernel, *bias = operands
    for axis, letter in ((2, "W"), (1, "H")):  # the kernel's order is row, column, channel
        x = _windows(x, axis, convolution, letter)
    matrix = tensors.twin(kernel, (kernel.shape[0], x.shape[3]), tensors.grid_of(kernel))
    options = options | {"keepNumDims": True, ACTIVATION: convolution.attrs.get(ACTIVATION, 0)}
    return tensors.like(convolution.output, "tfl.FULLY_CONNECTED", [x, matrix, *bias], options)


def _windows(x: Value, axis: int, convolution: Node, letter: str) -> Value:
    """Each result's taps along one axis, side by side along the channels."""
    taps, count, size = (value.shape[axis] or 0 for value in (convolution.inputs[1], convolution.output, x))
    stride, dilation = convolution.attrs[f"stride{letter}"], convolution.attrs.get(f"dilation{letter}Factor", 1)
    if taps == stride == 1:
        return x

    def along(number: int, others: int) -> list[int]:
        return [number if at == axis else others for at in range(4)]

    def sized(length: int, channels: int | None) -> tuple[int | None, ...]:
        return (*x.shape[:axis], length, *x.shape[axis + 1 : 3], channels)

    reach = (count - 1) * stride + 1
    missing = reach + (taps - 1) * dilation - size
    if missing > 0 and convolution.attrs["padding"] == SAME:
        pads = ops.const(list(zip(along(missing // 2, 0), along(missing - missing // 2, 0), strict=True)), "int32")
        x = ops.emit("tfl.PAD", [x, pads], "float32", sized(size + missing, x.shape[3]))
    masks = dict.fromkeys(("beginMask", "endMask"), 15 - 2**axis)
    parts = []
    for start in range(0, taps * dilation, dilation):
        bounds = map(ops.vector, (along(start, 0), along(start + reach, 0), along(stride, 1)))
        parts.append(ops.emit("tfl.STRIDED_SLICE", [x, *bounds], "float32", sized(count, x.shape[3]), **masks))
    channels = taps * (x.shape[3] or 0)
    return parts[0] if taps == 1 else ops.emit("tfl.CONCATENATION", parts, "float32", sized(count, channels), axis=3)
