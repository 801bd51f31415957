"""Builds a transformer, a U-Net, a detector and a perceptron, with seeded weights."""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper


class NetworkBuilder:
    """Collects nodes. Inputs that are not names become constants."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[Any] = []
        self.weights: list[Any] = []

    def add(self, op_type: str, *inputs: Any, outputs: int = 1, **attrs: Any) -> Any:
        name = f"{op_type.lower()}{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
        for value, input_name in zip(inputs, names, strict=True):
            if not isinstance(value, str):
                array = np.asarray(value)
                array = array.astype(np.float32) if array.dtype.kind == "f" else array
                self.weights.append(numpy_helper.from_array(array, input_name))
        results = [f"{name}.out{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, name, **attrs))
        return results if outputs > 1 else results[0]

    def create_weights(self, *shape: int, fan_in: int = 100) -> Any:
        return self.rng.standard_normal(shape) * (2 / fan_in) ** 0.5

    def add_conv(
        self, x: str, in_channels: int, out_channels: int, size: int = 3, stride: int = 1
    ) -> Any:
        weights = self.create_weights(
            out_channels, in_channels, size, size, fan_in=in_channels * size**2
        )
        shape = {"pads": [(size - 1) // 2] * 4, "strides": [stride] * 2}
        return self.add("Conv", x, weights, self.create_weights(out_channels), **shape)

    def add_linear(self, x: str, in_channels: int, out_channels: int) -> Any:
        product = self.add(
            "MatMul", x, self.create_weights(in_channels, out_channels, fan_in=2 * in_channels)
        )
        return self.add("Add", product, self.create_weights(out_channels))

    def build_model(self, shape: list[int]) -> ModelProto:
        """Return the model whose input "x" has `shape`, and whose output is the last node's."""
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
        y = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "network", [x], [y], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def build_ten_nodes() -> ModelProto:
    """Return a small perceptron, whose run time is dominated by per-call overhead."""
    net, x = NetworkBuilder(), "x"
    for _ in range(3):
        x = net.add("Relu", net.add_linear(x, 64, 64))
    net.add("Softmax", x)
    return net.build_model([1, 64])


def build_vit(size: int = 224, width: int = 192, depth: int = 12, heads: int = 3) -> ModelProto:
    """Return a vision transformer. The defaults are the sizes of ViT-Tiny."""
    net, tokens = NetworkBuilder(), (size // 16) ** 2 + 1

    def add_norm(x: str) -> Any:
        return net.add(
            "LayerNormalization", x, 1 + net.create_weights(width), net.create_weights(width)
        )

    patches = net.add(
        "Conv", "x", net.create_weights(width, 3, 16, 16, fan_in=768), strides=[16, 16]
    )
    x = net.add("Transpose", net.add("Reshape", patches, [1, width, -1]), perm=[0, 2, 1])
    x = net.add(
        "Add",
        net.add("Concat", net.create_weights(1, 1, width), x, axis=1),
        net.create_weights(tokens, width),
    )
    for _ in range(depth):
        qkv = net.add(
            "Reshape", net.add_linear(add_norm(x), width, 3 * width), [1, tokens, 3, heads, -1]
        )
        qkv = net.add("Transpose", qkv, perm=[2, 0, 3, 1, 4])
        q, k, v = (net.add("Gather", qkv, index) for index in range(3))
        scores = net.add("MatMul", q, net.add("Transpose", k, perm=[0, 1, 3, 2]))
        probabilities = net.add("Softmax", net.add("Mul", scores, (width / heads) ** -0.5))
        attended = net.add("Transpose", net.add("MatMul", probabilities, v), perm=[0, 2, 1, 3])
        x = net.add(
            "Add", x, net.add_linear(net.add("Reshape", attended, [1, tokens, width]), width, width)
        )
        hidden = net.add("Gelu", net.add_linear(add_norm(x), width, 4 * width))
        x = net.add("Add", x, net.add_linear(hidden, 4 * width, width))
    net.add_linear(net.add("Gather", add_norm(x), 0, axis=1), width, 100)
    return net.build_model([1, 3, size, size])


def build_unet(size: int = 128, width: int = 16) -> ModelProto:
    """Return a U-Net that upsamples once with Resize and twice with ConvTranspose."""
    net = NetworkBuilder()

    def add_block(x: str, in_channels: int, out_channels: int) -> Any:
        x = net.add("Relu", net.add_conv(x, in_channels, out_channels))
        x = net.add_conv(x, out_channels, out_channels)
        gain, bias = 1 + net.create_weights(out_channels), net.create_weights(out_channels)
        x = net.add("InstanceNormalization", x, gain, bias)
        return net.add("LeakyRelu", x)

    skips = [add_block("x", 3, width)]
    for _ in range(3):
        pooled = net.add("MaxPool", skips[-1], kernel_shape=[2, 2], strides=[2, 2])
        skips.append(add_block(pooled, width, 2 * width))
        width *= 2
    x = skips.pop()
    while skips:
        if len(skips) == 2:
            x = net.add_conv(x, width, width // 2, 1)
            x = net.add("Resize", x, "", [1.0, 1, 2, 2], mode="linear")
        else:
            weights = net.create_weights(width, width // 2, 2, 2, fan_in=width)
            x = net.add("ConvTranspose", x, weights, net.create_weights(width // 2), strides=[2, 2])
        x = add_block(net.add("Concat", skips.pop(), x, axis=1), width, width // 2)
        width = width // 2
    net.add("Softmax", net.add_conv(x, width, 3, 1), axis=1)
    return net.build_model([1, 3, size, size])


def build_yolo(size: int = 320, width: int = 16) -> ModelProto:
    """Return a detector: split-concat blocks, pyramid pooling, a top-down path, box decoding."""
    net, classes, bins = NetworkBuilder(), 10, 8

    def add_conv_silu(x: str, *shape: int) -> Any:
        x = net.add_conv(x, *shape)
        return net.add("Mul", x, net.add("Sigmoid", x))

    def add_block(x: str, in_channels: int, out_channels: int) -> Any:
        half = out_channels // 2
        x = add_conv_silu(x, in_channels, out_channels, 1)
        parts = net.add("Split", x, axis=1, num_outputs=2, outputs=2)
        parts.append(
            net.add("Add", parts[1], add_conv_silu(add_conv_silu(parts[1], half, half), half, half))
        )
        return add_conv_silu(net.add("Concat", *parts, axis=1), 3 * half, out_channels, 1)

    levels = [add_conv_silu("x", 3, width, 3, 2)]
    for _ in range(3):
        levels.append(
            add_block(add_conv_silu(levels[-1], width, 2 * width, 3, 2), 2 * width, 2 * width)
        )
        width *= 2
    pools = [add_conv_silu(levels[-1], width, width // 2, 1)]
    for _ in range(3):
        pools.append(net.add("MaxPool", pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
    top = add_conv_silu(net.add("Concat", *pools, axis=1), 2 * width, width, 1)
    upsampled = net.add("Resize", top, "", [1.0, 1, 2, 2], mode="nearest")
    lower = add_block(net.add("Concat", upsampled, levels[-2], axis=1), width * 3 // 2, width)
    depth = 4 * bins + classes
    heads = (
        net.add("Reshape", net.add_conv(x, width, depth, 1), [1, depth, -1]) for x in (lower, top)
    )
    predictions = net.add("Concat", *heads, axis=2)
    boxes, scores = net.add("Split", predictions, [4 * bins, classes], axis=1, outputs=2)
    boxes = net.add("Transpose", net.add("Reshape", boxes, [1, 4, bins, -1]), perm=[0, 2, 1, 3])
    bin_values = np.arange(float(bins)).reshape(1, bins, 1, 1)
    boxes = net.add("Conv", net.add("Softmax", boxes, axis=1), bin_values)
    boxes = net.add("Reshape", boxes, [1, 4, -1])
    top_left, bottom_right = (
        net.add("Slice", boxes, [start], [start + 2], [1]) for start in (0, 2)
    )
    centers = net.add("Div", net.add("Sub", bottom_right, top_left), 2.0)
    box_sizes = net.add("Add", bottom_right, top_left)
    net.add("Concat", centers, box_sizes, net.add("Sigmoid", scores), axis=1)
    return net.build_model([1, 3, size, size])


def create_inputs(model: ModelProto) -> dict[str, Any]:
    """Return seeded inputs for a `model` from this module."""
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}
