"""The ordered list of graph passes that run before ONNX Runtime loads a graph."""

from hal_cpu.passes.bool_casts import guard_casts_to_bool
from hal_cpu.passes.cast_round_trips import remove_cast_round_trips
from hal_cpu.passes.clipped_lstm import speculate_clipped_lstms
from hal_cpu.passes.empty_inputs import guard_empty_inputs
from hal_cpu.passes.empty_products import guard_empty_products
from hal_cpu.passes.equal_size_resize import guard_equal_size_resizes
from hal_cpu.passes.hybrid_products import rewrite_hybrid_products
from hal_cpu.passes.int64_arithmetic import guard_int64_arithmetic
from hal_cpu.passes.integer_division import guard_integer_divisions
from hal_cpu.passes.long_sums import guard_long_sums
from hal_cpu.passes.maxima import guard_maxima
from hal_cpu.passes.old_releases import guard_old_release
from hal_cpu.passes.output_widening import widen_outputs
from hal_cpu.passes.prelu import decompose_prelus
from hal_cpu.passes.quantized_groups.rewrite import rewrite_quantized_groups
from hal_cpu.passes.scatter_reductions import guard_scatter_reductions
from hal_cpu.passes.sigmoid import guard_sigmoids
from hal_cpu.passes.signedness import convert_signedness

PASSES = (
    remove_cast_round_trips,
    guard_casts_to_bool,
    guard_old_release,
    widen_outputs,
    guard_integer_divisions,
    guard_int64_arithmetic,
    decompose_prelus,
    rewrite_hybrid_products,
    speculate_clipped_lstms,
    guard_maxima,
    guard_scatter_reductions,  # after guard_maxima, which adds scatters
    rewrite_quantized_groups,
    convert_signedness,
    guard_long_sums,
    guard_sigmoids,
    guard_empty_products,
    # These are last, because they move nodes into If branches, where other passes miss them.
    guard_equal_size_resizes,
    guard_empty_inputs,
)
"""These run whatever the `optimize` hint is. With it, `isolate_unfusible_groups` follows."""
