import pickle

import ml_dtypes
import numpy as np

from hal.ipc.channel import decode_values, encode_values


def test_values_of_every_kind_round_trip():
    values = [np.array(2.0), np.ones((0, 3)), np.array([True]), np.arange(6).reshape(2, 3).T]
    values += [np.array(["é"], object), np.ones(3, ml_dtypes.bfloat16)]
    values += [[np.ones((1, 4), np.float32)], None, {1: 0.5}]
    decoded = decode_values(pickle.loads(pickle.dumps(encode_values(values), 5)))
    for actual, expected in zip(decoded, values, strict=True):
        assert repr(actual) == repr(expected)
