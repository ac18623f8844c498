import contextlib
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several workers share one GPU.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # Compiling for an absent GPU needs no cuDNN.

import jax
import pytest

import jaxgemm
from jaxgemm._core.device import as_device

jax.config.update("jax_num_cpu_devices", 4)


def has_hopper():
    return as_device(jax.devices()[0]).is_hopper


@contextlib.contextmanager
def kernels():
    """Real kernels on a Hopper GPU, and interpreted ones with race detection on a CPU."""
    if has_hopper():
        yield
    elif jax.__version_info__ < (0, 11):
        pytest.skip("the interpreter needs JAX 0.11")
    else:
        with jaxgemm.interpret(), jax.default_device(jax.devices("cpu")[0]):
            yield


@pytest.fixture
def hopper():
    with kernels():
        yield "hopper"


@pytest.fixture(params=["xla", "hopper"])
def backend(request):
    with kernels() if request.param == "hopper" else contextlib.nullcontext():
        yield request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not has_hopper():
        pytest.skip("needs a Hopper GPU")
