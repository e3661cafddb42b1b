"""One function on pytrees, lowered by `jax.export`, with a description that any JAX can read."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir, partial_eval

from fnn.core.dtypes import check_integers, narrowed
from fnn.core.errors import ArgumentError, FileError, ShapeError
from fnn.core.keys import is_key, unwrap_key
from fnn.core.paths import Tree, check_leaves, flatten, refill
from fnn.export.axes import BATCH, Axes, shape_at, sizes_of, spec_of
from fnn.export.checking import Twins
from fnn.store import structure

PLATFORMS = ("cpu", "cuda", "tpu")


@dataclasses.dataclass(frozen=True)
class Function:
    """Takes one tree of arrays. `info` is JSON: its inputs, its outputs, and their structure."""

    info: dict[str, Any]
    code: bytes
    text: str

    @classmethod
    def lower(cls, fn: Callable[[Tree], Tree], arguments: Tree, name: str) -> "Function":
        """Lower `fn(arguments)`. Those of its `weights` that it does not use are dropped."""
        for path, leaf in flatten(arguments).items():
            _check_key_type(path, leaf)
        specs = {path: spec_of(leaf) for path, leaf in flatten(arguments).items()}
        results = []

        def on_leaves(*leaves: jax.Array) -> list[jax.Array]:
            words = refill(arguments, dict(zip(specs, leaves, strict=True)))
            result = jax.tree.map(jnp.asarray, fn(jax.tree.map(_wrap_key, arguments, words)))
            results.append((structure.encode(result), list(flatten(result))))
            return list(map(unwrap_key, jax.tree.leaves(result)))

        with _without_source_paths():
            traced = jax.make_jaxpr(on_leaves)(*specs.values())
            needed = [not path.startswith("weights/") for path in specs]
            jaxpr, used = partial_eval.dce_jaxpr(
                traced.jaxpr, [True] * len(traced.out_avals), needed
            )
            specs = {path: specs[path] for path, use in zip(specs, used, strict=True) if use}
            pruned = functools.partial(jax.core.eval_jaxpr, jaxpr, traced.consts)
            pruned.__name__ = name  # type: ignore[attr-defined]
            exported = jax.export.export(jax.jit(pruned), platforms=PLATFORMS)(*specs.values())
        ((layout, paths),) = results
        info = {
            "inputs": [_describe(*item) for item in specs.items()],
            "outputs": [_describe(*item) for item in zip(paths, exported.out_avals, strict=True)],
            "structure": layout,
            "jax": jax.__version__,
        }
        from jax.extend.mlir import ir  # slow to import

        with mlir.make_ir_context():
            module = ir.Module.parse(exported.mlir_module())
            text = module.operation.get_asm(large_elements_limit=64, enable_debug_info=False)
        return cls(info, bytes(exported.serialize()), str(text))

    @classmethod
    def lower_freely(
        cls, fn: Callable[[Tree], Tree], arguments: Tree, axes: Axes, name: str
    ) -> tuple["Function", Axes]:
        """Lower `fn` for all sizes that it takes of the free `axes`."""
        function, axes = axes.traced(lambda free: cls.lower(fn, free, name), fn, arguments)
        bounds = {"bounds": axes.bounds} if axes.bounds else {}
        return dataclasses.replace(function, info=function.info | bounds), axes

    def check(
        self,
        original: Callable[[Tree], Tree],
        arguments: Tree,
        axes: Axes,
        may_branch: bool,
        compared: Callable[[str], bool] = lambda path: True,
    ) -> None:
        if jax.export.default_export_platform() in PLATFORMS:
            half = any(name in self.text for name in ("f16>", "f8E"))
            Twins("the program", self, original, half, may_branch, compared=compared).check(
                arguments, axes
            )

    def __call__(self, arguments: Tree) -> Tree:
        leaves = self._checked(arguments)
        try:
            results = self._compiled(*leaves)
        except Exception as error:
            if "RESOURCE_EXHAUSTED" in str(error) or self._compiles(leaves):
                error.add_note("in a call of an exported program")
                raise
            raise FileError(self._why_not(error)) from error
        paths = [output["path"] for output in self.info["outputs"]]
        return structure.decode(
            self.info["structure"], dict(zip(paths, results, strict=True)).__getitem__
        )

    def _compiles(self, leaves: list[jax.Array]) -> bool:
        """Whether the program itself is sound, so that a failure comes from how it was called."""
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        with contextlib.suppress(Exception):
            return bool(self._compiled.lower(*shapes).compile())
        return False

    def _why_not(self, error: Exception) -> str:
        if (platform := jax.export.default_export_platform()) not in PLATFORMS:
            return f"a program runs on {', '.join(PLATFORMS)}, and this is {platform}"
        subject = "JAX cannot run this program"
        if self.info["jax"] != jax.__version__:
            subject = f"JAX {jax.__version__} cannot run this program of JAX {self.info['jax']}"
        return (
            f"{subject} ({error}). Its weights, signature and text are intact. Export it again "
            "from the model's code, with fnn.export or `fnn export RUN FILE`."
        )

    @functools.cached_property
    def _compiled(self) -> Any:
        return jax.jit(jax.export.deserialize(bytearray(self.code)).call)

    def _checked(self, arguments: Tree) -> list[jax.Array]:
        leaves = flatten(arguments).items()
        for path, leaf in leaves:
            _check_key_type(path, leaf)
        given = {p: jnp.asarray(check_integers(p, unwrap_key(leaf))) for p, leaf in leaves}
        inputs = {spec["path"]: spec for spec in self.info["inputs"]}
        shapes = {path: spec["shape"] for path, spec in inputs.items()}
        sizes, expected = sizes_of(shapes, self.info.get("bounds", {}), given), {}
        for path, spec in inputs.items():
            shape = shape_at(spec["shape"], sizes)
            expected[path] = jax.ShapeDtypeStruct(shape, jnp.dtype(spec["dtype"]))
            if path not in given:
                continue
            if jax.dtypes.canonicalize_dtype(spec["dtype"]) != spec["dtype"]:
                raise ArgumentError(
                    f"this program takes {spec['dtype']}, which needs JAX's jax_enable_x64 setting"
                )
            if BATCH in spec["shape"] and given[path].ndim == len(shape) - 1:
                raise ShapeError(
                    f"{path} should have the shape {spec['shape']}; got {given[path].shape}. For "
                    "one example, add a batch axis with x[None]."
                )
            if jnp.promote_types(given[path].dtype, spec["dtype"]) == spec["dtype"]:
                given[path] = narrowed(given[path], spec["dtype"], path)
        check_leaves(expected, given, "the arguments do not fit this program", dtypes=True)
        return [given[path] for path in inputs]


def signature(specs: list[Mapping[str, Any]]) -> dict[str, str]:
    return {s["path"]: f"{s['dtype']}[{','.join(map(str, s['shape']))}]" for s in specs}


def _check_key_type(path: str, leaf: Any) -> None:
    if is_key(leaf) and leaf.dtype != (default := jax.eval_shape(jax.random.key, 0).dtype):
        raise ArgumentError(f"{path} is a {leaf.dtype}, and a program takes only {default}")


def _wrap_key(like: Any, words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words) if is_key(like) else words


def _describe(path: str, spec: Any) -> dict[str, Any]:
    shape = [n if isinstance(n, int) else str(n) for n in spec.shape]
    return {"path": path, "dtype": spec.dtype.name, "shape": shape}


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    option = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)
