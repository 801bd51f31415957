"""The ONNX Runtime adapter that the cpu and providers plugins share.

`hal_providers` imports no other part of `hal_cpu`, and this package imports none either.

A warm start uses these modules, which import neither onnx nor onnx_ir:

- `session`: imports ONNX Runtime, and creates sessions with safe defaults.
- `executor`: runs a session, with `value_conversion`, `profiling` and `node_names`.
- `processor`: identifies the CPU and its instruction sets.

Only compilation uses these:

- `serialization`: passes a graph to a session without copying its weights.
- `known_bugs`, `rewrites`, `resize`, `tree_classifier`: operator forms that ONNX Runtime computes
  incorrectly, and their equivalents.
- `optimizers`: selects the graph optimizers that are safe for a graph.
- `dataflow`, `graph_editor`: analyses and edits for graph passes.
"""
