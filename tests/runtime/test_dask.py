import ipaddress
import subprocess
import sys

import numpy as np
import psutil
import pytest
from distributed import Client
from onnx.reference import ReferenceEvaluator

from examples import dask_inference as example
from tests.fakes import DIGITS

pytestmark = pytest.mark.slow


def test_each_worker_compiles_once_for_its_own_hardware():
    images = np.load(example.HERE / "digits.npy")
    expected = ReferenceEvaluator(str(DIGITS)).run(None, {"image": images})[0].argmax(1)

    def prepare_worker(hardware, dask_worker):
        import os

        import hal

        os.environ["HAL_BACKENDS"] = hardware[dask_worker.address]
        compile, dask_worker.compiled = hal.compile, []

        def compile_and_record(*arguments, **options):
            dask_worker.compiled.append(compile(*arguments, **options))
            return dask_worker.compiled[-1]

        hal.compile = compile_and_record

    with example.local_cluster() as cluster, Client(cluster) as client:
        hardware = dict(zip(client.nthreads(), ["cpu", "reference"], strict=True))
        client.run(prepare_worker, hardware)
        client.register_plugin(example.Compiled(DIGITS.read_bytes(), threads=1))
        for _ in range(2):
            np.testing.assert_array_equal(example.predict(client, images), expected)
        plans = client.run(lambda dask_worker: [c.plan.backends for c in dask_worker.compiled])
        process = psutil.Process()
        sockets = [
            s for p in (process, *process.children(recursive=True)) for s in p.net_connections()
        ]
    assert plans == {address: [[backend]] for address, backend in hardware.items()}
    listening = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
    assert listening
    assert all(ipaddress.ip_address(ip).is_loopback for ip in listening)


def test_the_example_runs_as_a_script():
    result = subprocess.run([sys.executable, example.__file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[0]) > 90
