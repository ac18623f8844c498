"""What the forward pass of a chain saves, and the products and epilogues of its backward pass."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from jaxgemm._epilogue import derivative, scalar
from jaxgemm._epilogue.derivative import Derivative
from jaxgemm._epilogue.graph import Node
from jaxgemm._fused.primitive import fused
from jaxgemm._fused.stage import Arrays, Result, Stage, chained, spread
from jaxgemm._planning.planner import Backend
from jaxgemm._product.options import Options, sum_dtype
from jaxgemm._product.primitive import product, transposed
from jaxgemm._product.spec import GATE, GROUP, ROW, Labels, Spec, within

Gradient = jax.Array | None  # None is zero.


class _Pending(NamedTuple):
    """A cotangent that is still a product, so that the next derivative can be its epilogue."""

    spec: Spec
    options: Options
    arrays: Sequence[jax.Array]

    def force(self) -> jax.Array:
        return product(self.spec, self.options, *self.arrays)

    def stage(self, **fields: Any) -> Stage:
        dtype = sum_dtype(*(x.dtype for x in self.arrays[:2]))
        return Stage.bare(self.spec, dataclasses.replace(self.options, out_dtype=dtype), **fields)

    def run(self, stage: Stage, *operands: jax.Array) -> list[jax.Array]:
        return fused([stage], *self.arrays[:2], *operands, *self.arrays[2:])


class _Saved(NamedTuple):
    """An array that stands in for some of a stage's sums: for each, the value this many steps on."""

    steps: dict[int, int]
    result: Result


def linearize(stages: Sequence[Stage], arrays: Sequence[jax.Array], wanted: Sequence[bool]) -> tuple[Any, Partial]:
    """Runs a chain. Also returns a pytree of residuals, which maps cotangents to the arrays' gradients."""
    results: list[Any] = []
    pulls, is_varied = [], list[bool]()
    for (stage, own), (_, flags) in zip(chained(stages, arrays), chained(stages, wanted), strict=True):
        own, flags = [checkpoint_name(x, stage.residual_name) for x in results] + own, is_varied + flags
        rule = _Rule(stage, stage.arrays(list(map(jax.typeof, own))), stage.arrays(flags))
        results, pull = rule.forward(stage.arrays(own))
        pulls.append(pull)
        is_varied = [any(flags) and _is_inexact(results[0].dtype)]
    return results, Partial(_pull_chain, pulls)


def _pull_chain(pulls: Sequence[Callable[..., list[Any]]], cotangents: Sequence[Gradient]) -> list[Gradient]:
    gradients: list[Any] = []
    for pull in reversed(pulls):
        first, *rest = pull(cotangents)
        cotangents, gradients = [first], rest + gradients
    return [x.force() if isinstance(x, _Pending) else x for x in (*cotangents, *gradients)]


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    """One stage's share of both passes."""

    stage: Stage
    avals: Arrays
    wanted: Arrays

    def forward(self, arrays: Arrays) -> tuple[list[jax.Array], Partial]:
        stage, count = self.stage, len(self.stage.results)
        d, saved = self._full_derivative, self._saved
        stand_ins = self._stand_ins(d)

        def with_saved(*xs: Any) -> list[jax.Array]:
            ends = scalar.evaluate(
                [stand_ins[i] for own in saved for i in own.steps], dict(zip(d.inputs, xs, strict=True))
            )
            return [*stage.function(*xs), *ends]

        results = (*stage.results, *(own.result for own in saved))
        outputs = fused([stage.computing(with_saved, stage.typed_operands, results) if saved else stage], *arrays.flat)

        lhs, *rhs = self.wanted.factors or [False]
        reads = [not set(nodes).isdisjoint(d.reads(stand_ins.values())) for nodes in stage.by_input(d.inputs)]
        needed = Arrays(
            [any(rhs), *[lhs] * len(rhs)][: len(arrays.factors)], reads[stage.products :], [True] * len(arrays.bounds)
        )
        recomputes = any(result.reduction in ("max", "min") for result in stage.results)
        kept = [x if is_needed or recomputes else None for x, is_needed in zip(arrays.flat, needed.flat, strict=True)]
        named = [checkpoint_name(x, stage.residual_name) for x in outputs[count:]]
        return outputs[:count], Partial(self.backward, stage.arrays(kept), named)

    def backward(self, arrays: Arrays, saved: Sequence[jax.Array], cotangents: Sequence[Any]) -> list[Any]:
        """The gradient of each array. That of lhs may be left pending."""
        stage = self.stage
        cotangents = [None if ct is None else self._per_element(i, ct, arrays) for i, ct in enumerate(cotangents)]
        inputs = self._epilogue_gradients(arrays, saved, cotangents)
        factors = self._factor_gradients(arrays, inputs[: stage.products])
        operands = [self._finish_operand(i, x, arrays) for i, x in enumerate(inputs[stage.products :])]
        return [*factors, *operands, *[None] * len(arrays.bounds)]

    @functools.cached_property
    def _full_derivative(self) -> Derivative:
        return self._derivative([r.dtype if _is_inexact(r.dtype) else None for r in self.stage.results])

    def _derivative(self, cotangent_dtypes: Sequence[np.dtype | None]) -> Derivative:
        stage, (lhs, *rhs) = self.stage, self.wanted.factors or [False]
        program, flags = stage.program, [*(lhs or own for own in rhs), *self.wanted.operands]
        inputs = zip(stage.by_input(range(len(program.inputs))), flags, strict=True)
        outputs = zip(stage.by_result(range(len(program.outputs))), cotangent_dtypes, strict=True)
        given = {i: dtype for own, dtype in outputs if dtype is not None for i in own}
        return Derivative.of(stage.function, program.inputs, [i for own, flag in inputs if flag for i in own], given)

    @functools.cached_property
    def _narrow(self) -> np.dtype:
        """The dtype of arrays between kernels: the factors' 16 bits, unless a result has more precision or range."""
        results = [r.dtype for r in self.stage.results if _is_inexact(r.dtype) and not r.reduction]
        for dtype in (x.dtype for x in self.avals.factors if x.dtype.itemsize == 2 and _is_inexact(x.dtype)):
            if results and all(own == dtype or (dtype == jnp.bfloat16 and own.itemsize <= 2) for own in results):
                return dtype
        return self.stage.options.out_dtype

    @functools.cached_property
    def _saved(self) -> list[_Saved]:
        stage, found = self.stage, []
        for i in range(stage.sums):
            if run := self._full_derivative.funnel(i, stage.sums):
                steps, is_linear = derivative.funnel(stage.function, stage.program.inputs, i, stage.sums)
                # A value from before a scale or a bias could overflow, or end up across a kink, if it were rounded.
                may_round = len(run) >= steps or (is_linear and self._narrow == jnp.bfloat16)
                dtype = np.dtype(run[-1].aval.dtype)
                if dtype == stage.options.out_dtype and _is_inexact(dtype) and may_round:
                    dtype = self._narrow
                found.append(
                    _Saved({i: len(run) - 1}, Result(stage.space, np.dtype("int8") if dtype.kind == "b" else dtype))
                )
        if GATE in stage.spec.out and len(found) == 2 and found[0].result == found[1].result:
            # Packed like its own gradient, which can then overwrite it.
            return [_Saved(found[0].steps | found[1].steps, found[0].result._replace(labels=stage.spec.out))]
        return found

    def _stand_ins(self, d: Derivative) -> dict[int, Node]:
        """The nodes of `d` that are saved. With fewer cotangents, a funnel only grows longer, or vanishes."""
        runs = {i: (d.funnel(i, self.stage.sums), steps) for own in self._saved for i, steps in own.steps.items()}
        return {i: run[steps] for i, (run, steps) in runs.items() if run}

    def _per_element(self, index: int, cotangent: Any, arrays: Arrays) -> Any:
        """Turns the cotangent of a reduction into that of the elements which it combines."""
        stage, result = self.stage, self.stage.results[index]
        if not result.reduction:
            return cotangent
        if result.reduction == "sum":
            full = stage.aval(self.avals.flat, stage.space, result.dtype)
            sharding = full.sharding if full.sharding.mesh.explicit_axes else None
            return spread(cotangent, result.labels, stage.space, full.shape, sharding)

        # Only the unrounded elements can say which of them won, so they are computed again.
        elements = Result(stage.space, result.dtype)
        (output,) = stage.by_result(range(len(stage.program.outputs)))[index]
        (y,) = fused([stage.returning([elements], [output])], *arrays.flat)

        def step(function: Callable[..., Any], to: Result, *reduced: jax.Array) -> jax.Array:
            operands = [(stage.space, y.dtype), *((result.labels, x.dtype) for x in reduced)]
            alone = stage.without_products.computing(lambda *xs: [function(*xs)], operands, [to])
            return fused([alone], y, *reduced, *arrays.bounds)[0]

        best = step(lambda y: y, result)
        ties = step(lambda y, best: jnp.int32(y == best), Result(result.labels, np.dtype("int32"), "sum"), best)
        return step(
            lambda y, best, ties, ct: jnp.where(y == best, ct / ties.astype(ct.dtype), 0),
            elements,
            best,
            ties,
            cotangent,
        )

    def _epilogue_gradients(self, arrays: Arrays, saved: Sequence[jax.Array], cotangents: Sequence[Any]) -> list[Any]:
        """The gradient of each product and each operand, from one pass."""
        stage = self.stage
        pending = cotangents[0] if isinstance(cotangents[0], _Pending) else None
        base = pending.stage(in_place="temporary", approximate=stage.approximate) if pending else stage.without_products
        dtypes = [None if ct is None else base.options.out_dtype if pending else ct.dtype for ct in cotangents]
        d = self._derivative(dtypes)
        stand_ins = self._stand_ins(d)
        read = set(d.reads(stand_ins.values()))

        # Each array that the pass reads, its labels, and the nodes that it supplies.
        sources: list[tuple[Any, Labels, Sequence[Node | None]]] = []
        seeds = stage.by_result(list(map(d.cotangents.get, range(len(stage.program.outputs)))))
        for ct, result, nodes in zip(cotangents, stage.results, seeds, strict=True):
            sources += [(ct, stage.space if result.reduction else result.labels, nodes)] * (ct is not None)
        count = len(sources)
        sources += [
            (x, own.result.labels, list(map(stand_ins.get, own.steps)))
            for x, own in zip(saved, self._saved, strict=True)
        ]
        sources += zip(arrays.operands, stage.operands, stage.by_input(d.inputs)[stage.products :], strict=True)
        sources[count:] = [source for source in sources[count:] if not read.isdisjoint(source[2])]

        gradients: list[Any] = [None] * len(stage.inputs)
        targets: dict[int, tuple[Result, Sequence[Node | None]]] = {}
        for i, nodes in enumerate(stage.by_input(list(map(d.gradients.get, range(len(d.inputs)))))):
            if any(nodes):
                result = self._gradient_result(i)
                same = [
                    x
                    for x, labels, own in sources[:count]
                    if (labels, own) == (result.labels, list(map(_uncast, nodes)))
                ]
                # A product keeps out dead rows by itself, so it can take a cotangent that passes through.
                if same and not pending and same[0].dtype == result.dtype and self._feeds_product(i):
                    gradients[i] = same[0]
                else:
                    targets[i] = result, nodes
        if not targets:
            return gradients

        supplied = [node for _, _, nodes in sources for node in nodes]
        ends = [_uncast(node) for _, nodes in targets.values() for node in nodes]  # Rounded after any sum.

        def function(*xs: Any) -> list[jax.Array]:
            known = {
                node: lax.convert_element_type(x, node.aval.dtype) for node, x in zip(supplied, xs, strict=True) if node
            }
            values = iter(scalar.evaluate([node for node in ends if node], known))
            return [next(values) if node else jnp.zeros((), jnp.float32) for node in ends]

        operands = sources[bool(pending) :]
        step = base.computing(
            function, [(labels, x.dtype) for x, labels, _ in operands], [r for r, _ in targets.values()]
        )
        values = [x for x, _, _ in operands]
        outputs = pending.run(step, *values) if pending else fused([step], *values, *arrays.bounds)
        for i, output in zip(targets, outputs, strict=True):
            gradients[i] = output
        return gradients

    def _is_per_group(self, index: int) -> bool:
        return GROUP in self.stage.inputs[index] and GROUP not in self.stage.space

    def _feeds_product(self, index: int) -> bool:
        return index < self.stage.products or self._is_per_group(index)

    def _gradient_result(self, index: int) -> Result:
        """What the pass makes for an input. For a per-group operand that is one value per row."""
        stage, labels = self.stage, self.stage.inputs[index]
        if self._is_per_group(index):
            order = stage.spec.out if GATE in labels else stage.space
            labels = within(order, (*labels, *stage.spec.bounds, ROW))
        reduction = None if set(labels) >= set(stage.space) else "sum"
        if index < stage.products:
            return Result(labels, self._narrow)
        dtype = self.avals.operands[index - stage.products].dtype
        if self._is_per_group(index):
            is_narrow = self._narrow.itemsize == 2 and not reduction
            dtype = self._narrow if is_narrow else sum_dtype(dtype, dtype)
        return Result(labels, dtype, reduction)  # type: ignore[arg-type]

    def _finish_operand(self, index: int, gradient: Gradient, arrays: Arrays) -> Gradient:
        stage, aval = self.stage, self.avals.operands[index]
        if gradient is None or not self._is_per_group(stage.products + index):
            return gradient
        # A product with ones adds up each group in a fixed order, unlike a scatter.
        rows, labels = (*stage.spec.bounds, ROW), self._gradient_result(stage.products + index).labels
        ones = jnp.ones([gradient.shape[labels.index(label)] for label in rows], gradient.dtype)
        backend: Backend | None = "xla" if stage.options.backend == "xla" else None
        options = Options(aval.dtype, lax.Precision.HIGHEST, backend, None, stage.options.interpret)
        return product(
            Spec(rows, labels, stage.operands[index], stage.spec.bounds), options, ones, gradient, *arrays.bounds
        )

    def _factor_gradients(self, arrays: Arrays, cotangents: Sequence[Gradient]) -> list[Any]:
        stage = self.stage
        if not stage.products:
            return []

        def backward_product(index: int, rhs: int) -> _Pending | None:
            cotangent, operands = cotangents[rhs], arrays.product(rhs)
            if cotangent is None or not self.wanted.product(rhs)[index]:
                return None
            dtypes, operands[index] = [x.dtype for x in self.avals.product(rhs)], cotangent
            spec = stage.spec.renamed({GATE: stage.spec.unused_label})  # To these products it is any other axis.
            return _Pending(*transposed(spec, stage.options, index, dtypes, cotangent.dtype), operands)

        terms = [term for rhs in range(stage.products) if (term := backward_product(0, rhs))]
        lhs: Any = terms[0] if terms else None
        if len(terms) == 2:
            like = terms[1].spec.out, terms[1].options.out_dtype
            add = (
                terms[1]
                .stage(in_place="temporary")
                .computing(lambda x, y: [x + y.astype(x.dtype)], [like], [Result(*like)])
            )
            (lhs,) = terms[1].run(add, terms[0].force())
        return [lhs, *(backward_product(1, rhs) for rhs in range(stage.products))]


def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _uncast(node: Node | None) -> Node | None:
    return node.inputs[0] if node and node.name == "convert_element_type" else node
