import collections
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


def is_slow(item):
    """The keywords of a `slow` mark narrow it to the cases that have those parameters."""
    marks = item.iter_markers("slow")
    return any(all(item.callspec.params[name] == value for name, value in mark.kwargs.items()) for mark in marks)


def pytest_collection_modifyitems(config, items):
    """With no GPU, drops `slow` cases and two in three of a `grid` test's, unless JAXGEMM_TEST_ALL is set."""
    if has_hopper() or os.environ.get("JAXGEMM_TEST_ALL"):
        return
    numbers, dropped = collections.defaultdict(dict), set(filter(is_slow, items))
    for item in (item for item in items if item.get_closest_marker("grid")):
        params = dict(item.callspec.params)
        is_cheap = params.pop("backend", None) == "xla"
        seen = [(numbers[item.function, name], repr(value)) for name, value in params.items()]
        if sum(values.setdefault(value, len(values)) for values, value in seen) % 3 and not is_cheap:
            dropped.add(item)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
