"""Every public callable gives its arguments, its result, its errors and an example."""

import builtins
import inspect
import re
import typing

import pytest

import fnn

# Calls of these raise on bad input, as a `raise` in the body does.
RAISES = re.compile(r"^\s*raise (?!NotImplementedError)|\b_?(check_\w+|require)\(", re.M)


def is_ours(item):
    return (getattr(item, "__module__", None) or "").startswith("fnn")


def exported(module=fnn):
    for key in module.__all__:
        item = getattr(module, key)
        if inspect.ismodule(item):
            yield from exported(item)
        elif callable(item) and is_ours(item) and not typing.get_origin(item):
            yield f"{module.__name__}.{key}", item


def members(name, kind):
    """Those of `fnn.Module` are listed with it alone."""
    bases = [b for b in kind.__mro__ if is_ours(b) and (b is not fnn.Module or kind is b)]
    for key in sorted({key for base in bases for key in vars(base)}):
        member = getattr(kind, key)
        written = inspect.isroutine(member) or isinstance(member, property)
        if written and (key == "__call__" or not key.startswith("_")):
            yield f"{name}.{key}", member


EXPORTED = dict(exported())
CLASSES = {name: item for name, item in EXPORTED.items() if inspect.isclass(item)}
CALLABLES = EXPORTED | dict(pair for item in CLASSES.items() for pair in members(*item))


def text_of(item):
    """Classes that share a constructor may describe its arguments once, in its docstring."""
    texts = [item.__doc__]
    if inspect.isclass(item) and is_ours(item.__init__):
        texts.append(item.__init__.__doc__)
    return "\n\n".join(inspect.cleandoc(text or "") for text in texts)


def section(text, title):
    return "".join(re.findall(rf"^{title}:\n((?:    .*\n?|\n)+)", text, re.M))


def entries(text, title):
    lines = re.findall(r"^    (\S[^:\n]*): \S", section(text, title), re.M)
    return [name.strip("* ") for line in lines for name in line.split(",")]


def function_of(item):
    """What a call runs, or None where users make no call."""
    if not inspect.isclass(item):
        return None if isinstance(item, property) else item
    words = " ".join(item.__doc__.split())
    made_by_fnn = issubclass(item, BaseException) or "constructor is not public" in words
    return None if made_by_fnn else item.__init__ if is_ours(item.__init__) else item


def faults(name, item):
    text, function = text_of(item), function_of(item)
    if not text.strip():
        yield "has no docstring"
    if name in EXPORTED and ">>>" not in text:
        yield "has no example"
    for error in entries(text, "Raises"):
        if not hasattr(fnn, error.removeprefix("fnn.")) and not hasattr(builtins, error):
            yield f"raises {error}, which users cannot name"
    if function is None:
        return
    bare = inspect.isclass(item) and issubclass(item, fnn.Module) and function is item
    signature = inspect.Signature() if bare else inspect.signature(function)
    taken, described = [p for p in signature.parameters if p != "self"], entries(text, "Args")
    if sorted(taken) != sorted(described):
        yield f"takes {taken}, and its Args describe {described}"
    gives = not inspect.isclass(item) and signature.return_annotation not in (None, typing.NoReturn)
    if gives and not section(text, "(?:Returns|Yields)"):
        yield "has no Returns"
    body = getattr(item, "__post_init__", function) if inspect.isclass(item) else function
    written = inspect.isroutine(body) and not inspect.unwrap(body).__code__.co_filename.startswith(
        "<"
    )
    if written and RAISES.search(inspect.getsource(body)) and not entries(text, "Raises"):
        yield "raises, and has no Raises"


@pytest.mark.parametrize("package", sorted({name.rpartition(".")[0] for name in EXPORTED}))
def test_a_public_docstring_stands_alone(package):
    owners = tuple(f"{name}." for name in EXPORTED if name.rpartition(".")[0] == package)
    chosen = {name: item for name, item in CALLABLES.items() if f"{name}.".startswith(owners)}
    found = [f"{name} {fault}" for name, item in chosen.items() for fault in faults(name, item)]
    assert not found, "\n".join(found)


def test_each_kind_of_gap_is_found():
    def halve(x: int, *, exactly: bool = False) -> int:
        """Half of a number.

        Args:
            x: The number.
        """
        if exactly and x % 2:
            raise ValueError("odd")
        return x // 2

    assert [*faults("fnn.fit", halve)] == [
        "has no example",
        "takes ['x', 'exactly'], and its Args describe ['x']",
        "has no Returns",
        "raises, and has no Raises",
    ]
