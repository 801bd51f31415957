"""The WGSL renderer of `hal.codegen`, and the schedules of matrix products."""
