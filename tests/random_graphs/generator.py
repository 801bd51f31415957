"""Composes random patterns into a graph."""

import math
from functools import partial

from tests.random_graphs.builder import GraphBuilder
from tests.random_graphs.float_patterns import FLOAT_PATTERNS
from tests.random_graphs.quantized_patterns import QUANTIZED_PATTERNS

_SIZES = 1, 1, 2, 2, 3, 4, 4, 5, 8, 16
_MAX_ELEMENT_COUNT = 4096
_MAX_MAGNITUDE = 8


def generate_graph(seed, noise_seed=None):
    """Return the `GraphBuilder` of graph number `seed`."""
    g = GraphBuilder(seed, noise_seed)
    shape = [g.choose(*_SIZES) for _ in range(g.choose(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4))]
    if shape and g.draw_bool(0.15):
        shape[g.choose(0, g.random.randrange(len(shape)))] = 0
    x = g.add_input(g.create_array(shape, g.choose(*["float32"] * 8, "float16", "float64")))
    quantized_rate = g.choose(0, 0.3, 0.9)
    for _ in range(g.choose(1, 2, 2, 3, 4)):
        patterns = QUANTIZED_PATTERNS if g.draw_bool(quantized_rate) else FLOAT_PATTERNS
        build = partial(g.choose(*patterns), g, x)
        x = g.choose(g.add_if, g.add_loop)(build) if g.draw_bool(0.12) else build()
        if x.rank > 4 or math.prod(x.shape) > _MAX_ELEMENT_COUNT:
            break
        if g.draw_bool(0.15):
            g.add_output(x)
        if g.uses_float16:  # overflow has no single correct result
            bounds = x.dtype.type(-_MAX_MAGNITUDE), x.dtype.type(_MAX_MAGNITUDE)
            x = g.add_node("Clip", x, *bounds)
    g.add_output(g.add_node("Identity", x) if x.name in g.feeds or g.draw_bool(0.2) else x)
    return g
