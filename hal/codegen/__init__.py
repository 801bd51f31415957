"""The shared stages of a code-generating backend: lowering, kernel IR, fusion and memory planning.

A backend adds a renderer of the IR, a schedule for `Matmul`, and a runtime. See docs/codegen.md.
"""
