"""Keys of `metadata_props`, in which front ends store what ONNX has no field for."""

ORIGIN = "hal.origin"
"""On a node: the name of the user's node, if that was translated to several nodes."""

SOURCE = "hal.source"
"""On a node: the operator that it was translated from, such as "tflite.MEAN"."""

NOTE = "hal.note"
"""On a node: a note that the plan shows, such as "emulated in float"."""

WEIGHT_BITS = "hal.weight_bits"
"""On a DequantizeLinear of blockwise weights: their bit width. It is never folded or grouped."""

QUANT = "hal.quant"
"""On a graph input or output: its `QuantParams` as JSON."""

LAYOUT = "hal.layout"
"""On a graph input or output: a letter for each axis, such as "NHWC"."""

STATE = "hal.state"
"""On the model: a JSON object {output: input} of the hidden pairs that hold its variables."""
