"""Image layout and window geometry, shared by convolution and pooling."""

from collections.abc import Sequence

from hal.plugin import Op, WindowAxis, resolve_transposed_window_axes, resolve_window_axes
from hal_npu_sim.commands import Window
from hal_npu_sim.compiler.lowering import Lowering, get_static_shape, require
from hal_npu_sim.compiler.tasks import WindowIndexMap
from hal_npu_sim.compiler.tensors import Tensor


def create_index_map(window_axis: WindowAxis, task_axis: int) -> WindowIndexMap:
    """Return the map from output indices along `task_axis` to the input elements they read."""
    return WindowIndexMap(task_axis, window_axis.stride, window_axis.extent, -window_axis.pad_begin)


def create_window(rows: WindowAxis, cols: WindowAxis) -> Window:
    return Window(*zip(rows[:3], cols[:3], strict=True))


def view_as_image(tensor: Tensor) -> Tensor:
    """Return a view of ONNX's [N, C, H, W] or [N, C, W] as [N, H, W, C]."""
    require(len(tensor.shape) in (3, 4), "the NPU's windows have one or two dimensions")
    return (tensor[:, :, None] if len(tensor.shape) == 3 else tensor).transpose((0, 2, 3, 1))


def create_output_image(lowering: Lowering, op: Op) -> Tensor:
    """Create the output tensor of `op` in channels-last layout, and return it as an image."""
    rank = len(get_static_shape(op.outputs[0]))
    return view_as_image(lowering.create_tensor(op.outputs[0], (0, *range(2, rank), 1)))


def get_window_axes(op: Op, kernel_shape: Sequence[int]) -> list[WindowAxis]:
    """Return the row axis and the column axis. A one-dimensional window gets a height of 1."""
    resolve = resolve_transposed_window_axes if op.type == "ConvTranspose" else resolve_window_axes
    axes = resolve(op.attrs, get_static_shape(op.inputs[0])[2:], kernel_shape)
    return [WindowAxis()] * (2 - len(axes)) + axes
