"""The steps that all attention operators share. Heads are [batch, head, sequence, channel]."""

import numpy as np
import onnx_ir as ir

from hal.errors import DeclineError
from hal.graph.contrib.builder import ExpansionBuilder, Size

EXCLUDED_SCORE = float(np.finfo(np.float32).min)
"""Its weight after Softmax is zero."""


def compute_head_size(builder: ExpansionBuilder, hidden_size: Size, head_count: int) -> Size:
    """Return the number of channels of one head."""
    if isinstance(hidden_size, int) and (hidden_size % head_count or not hidden_size):
        raise DeclineError(
            f"its attribute 'num_heads' gives {head_count} heads, "
            f"which do not divide the hidden size {hidden_size}"
        )
    return builder.compute_size("Div", hidden_size, head_count)


def split_heads(builder: ExpansionBuilder, x: ir.Value, count: int, head_size: Size) -> ir.Value:
    """Convert [batch, sequence, hidden] to heads."""
    return builder.add("Transpose", builder.reshape(x, [0, 0, count, head_size]), perm=[0, 2, 1, 3])


def merge_heads(builder: ExpansionBuilder, x: ir.Value, count: int, head_size: Size) -> ir.Value:
    """Convert heads to [batch, sequence, hidden]."""
    hidden_size = builder.compute_size("Mul", head_size, count)
    return builder.reshape(builder.add("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, hidden_size])


def compute_scores(
    builder: ExpansionBuilder, query: ir.Value, key: ir.Value, head_size: Size
) -> ir.Value:
    """Return the products of queries and keys, times the attribute `scale` or its default."""
    scale = builder.attrs.get("scale")
    if not scale and isinstance(head_size, int):
        scale = head_size**-0.5
    elif not scale:
        scale = builder.add("Div", 1.0, builder.add("Sqrt", builder.cast(head_size, np.float32)))
    products = builder.add("MatMul", query, builder.add("Transpose", key, perm=[0, 1, 3, 2]))
    return builder.add("Mul", products, scale)
