"""The `rewrite_quantized_groups` pass, which is in `rewrite`."""
