"""Which epilogue programs the kernel can evaluate, and about how many instructions that takes."""

import jax.numpy as jnp
import numpy as np

from jaxgemm._core.epilogue import Epilogue, Step

_DTYPE_NAMES = "float32 bfloat16 float16 float8_e4m3fn float8_e5m2 int32 uint32 int16 uint16 int8 uint8 bool"
_DTYPES = frozenset(map(jnp.dtype, _DTYPE_NAMES.split()))

# Those that Pallas lacks, by their names in MLIR's math dialect, which CUDA's math library provides.
LIBRARY = {"pow": "powf"} | {
    name: name
    for name in "acos acosh asin asinh atan atanh cbrt ceil cosh erfc expm1 floor log1p sinh sqrt tan".split()  # noqa: SIM905
}

# Instructions per element. One of the special function unit counts as 4, since it issues that much less often.
_ON_BOOLEANS = dict.fromkeys(("and", "or", "xor", "not", "eq", "ne", "select_n", "convert_element_type"), 1.0)
_ON_INTEGERS = (
    _ON_BOOLEANS
    | dict.fromkeys(("add", "add_any", "sub", "mul", "square"), 0.7)  # Many merge into multiply-adds.
    | dict.fromkeys(("lt", "le", "gt", "ge", "max", "min"), 1.0)
    | {"abs": 0.0, "neg": 0.0, "clamp": 2.0, "integer_pow": 2.0}
)
_ON_FLOATS = (
    _ON_INTEGERS
    | dict.fromkeys((*LIBRARY, "atan2", "cos", "erf", "log", "sin", "tanh"), 30.0)
    | dict.fromkeys(("ceil", "floor", "round", "sign", "exp2"), 4.0)
    | {"is_finite": 1.0, "one_minus_square": 2.0, "exp": 5.0, "div": 8.0, "logistic": 10.0, "rsqrt": 8.0, "sqrt": 12.0}
)
_APPROXIMATE = {"tanh": 4.0, "erfc": 14.0}


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """What a value is held in while it is in registers."""
    if dtype.kind == "b" or dtype.itemsize == 4:
        return dtype
    return np.dtype(jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)


def why_not(epilogue: Epilogue) -> str | None:
    dtypes = epilogue.program.dtypes
    for dtype in (*dtypes, *(port.dtype for port in epilogue.results)):
        if dtype not in _DTYPES:
            return f"the kernel has no {dtype}"
    for step in epilogue.program.operations:
        if _cost(step, dtypes) is None:
            return f"the kernel has no such {step.primitive.name} of {dtypes[step.arguments[-1]]}"
    if any(port.reduction and port.dtype.kind == "b" for port in epilogue.results):
        return "the kernel does not reduce booleans"
    return None


def count(epilogue: Epilogue) -> float:
    """Instructions per element of the output."""
    cheaper, dtypes = _APPROXIMATE if epilogue.approximate else {}, epilogue.program.dtypes
    return sum(cheaper.get(step.primitive.name) or _cost(step, dtypes) or 0 for step in epilogue.program.operations)


def _cost(step: Step, dtypes: tuple[np.dtype, ...]) -> float | None:
    name, kinds = step.primitive.name, [wide_dtype(dtypes[i]).kind for i in step.arguments]
    if any(value is not None for key, value in step.params if key not in ("y", "rounding_method")):
        return None
    if name == "select_n" and (kinds[0] != "b" or len(kinds) != 3):
        return None
    return (_ON_FLOATS if "f" in kinds else _ON_BOOLEANS if kinds[-1] == "b" else _ON_INTEGERS).get(name)
