"""The converter of each TFLite operator, by family. Importing this package registers them all."""

from hal.formats.tflite.ops import (  # noqa: F401
    control_flow,
    detection,
    elementwise,
    image,
    indexing,
    linear,
    recurrent,
    reduction,
    shapes,
    spectral,
    stablehlo,
)
