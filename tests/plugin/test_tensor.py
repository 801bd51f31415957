import os
import subprocess
import sys

import numpy as np
import pytest

import hal

DESC = hal.TensorDesc(name="x", dtype="float32", shape=(2, 3))


def test_dlpack_shares_memory_and_numpy_copies():
    with hal.get_backend("cpu").create_tensor(DESC) as tensor:
        view, copy = np.from_dlpack(tensor), tensor.numpy()
        tensor.write([[1, 2, 3], [4, 5, 6]])
        assert (view.sum(), copy.sum()) == (21, 0)
        with pytest.raises(hal.InputError, match=r"float32\[2, 3\]"):
            tensor.write(np.zeros(3))
    assert view.sum() == 21
    with pytest.raises(hal.InputError, match="closed"):
        tensor.numpy()


def test_another_process_writes_through_the_handle():
    with hal.get_backend("cpu").create_tensor(DESC, shared=True) as tensor:
        fd, size, offset = tensor.handle
        code = (
            f"import mmap, array; mmap.mmap({fd}, {size})[:] = array.array('f', range(6)).tobytes()"
        )
        subprocess.run([sys.executable, "-c", code], pass_fds=[fd], check=True)
        assert (offset, tensor.numpy().ravel().tolist()) == (0, [0, 1, 2, 3, 4, 5])
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(fd)


def test_a_region_of_a_file(tmp_path):
    np.arange(2000, dtype=np.float32).tofile(tmp_path / "memory")
    create = hal.get_backend("cpu").create_tensor
    with (tmp_path / "memory").open("r+b") as file:
        tensor = create(DESC, fd=file.fileno(), size=24, offset=4400)
        for region in ({"size": 8}, {"offset": 7992}, {"offset": 2}):
            with pytest.raises(hal.InputError, match="'x'"):
                create(DESC, fd=file.fileno(), **region)
    assert tensor.numpy()[0, 0] == 1100
    tensor.write(np.zeros((2, 3)))
    assert np.fromfile(tmp_path / "memory", np.float32)[1099:1107].tolist() == [
        1099,
        *[0] * 6,
        1106,
    ]


def test_a_dynamic_shape_is_refused():
    with pytest.raises(hal.InputError, match="static shape"):
        hal.get_backend("cpu").create_tensor(hal.TensorDesc(dtype="int8", shape=("n",)))
