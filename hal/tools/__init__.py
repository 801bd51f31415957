"""Tools built on the runtime: verification, quantization, benchmarks and reports."""
