"""A Sphinx extension that writes the API reference from each module's `__all__`.

Annotations and defaults are read from the source. At run time an alias is gone: `Params` is just
`dict[str, Any]`, and `ArrayLike` a union of seven types.
"""

import ast
import collections
import dataclasses
import functools
import inspect
import re
import textwrap
import tomllib
import typing
from pathlib import Path

import fnn

MODULES = [fnn, *filter(inspect.ismodule, (getattr(fnn, name) for name in fnn.__all__))]
TYPES = tomllib.loads(Path(__file__).with_name("types.toml").read_text(encoding="utf-8"))
MEANINGS = {name: meaning for group in TYPES.values() for name, meaning in group.items()}
# A name in an annotation. The words of a Literal are matched too, so that they can be passed over.
WORD = re.compile(r"('[^']*'|[A-Za-z_][\w.]*)")
SECTION = re.compile(r"^(Args|Attributes|Returns):\n((?:    .*\n|\n)+)", re.M)


def is_ours(item):
    return (getattr(item, "__module__", None) or "").startswith("fnn")


def is_class(item):
    return inspect.isclass(item) and not typing.get_origin(item)


def exported(module):
    items = {name: getattr(module, name) for name in module.__all__}
    return {name: item for name, item in items.items() if not inspect.ismodule(item)}


CLASSES = {
    name: f"{module.__name__}.{name}"
    for module in MODULES
    for name, item in exported(module).items()
    if is_class(item)
}


@dataclasses.dataclass
class Written:
    """A signature as the source has it. `types` is by argument, with its stars."""

    arguments: str = "()"
    types: dict[str, str] = dataclasses.field(default_factory=dict)
    result: str = ""


def parsed(item):
    return ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]


def text_of(annotation):
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return annotation.value
    return ast.unparse(annotation) if annotation else ""


def constructor(kind):
    """The `__init__` that a class has from fnn's source, if any. `Module`'s takes nothing."""
    function = inspect.unwrap(kind.__init__)
    is_written = is_ours(function) and not function.__code__.co_filename.startswith("<")
    return function if is_written and function is not inspect.unwrap(fnn.Module.__init__) else None


def attribute_types(kind):
    """From the bodies of a class and its bases, and from lines such as `self.step: int = 0`."""
    types = {}
    for body in map(parsed, filter(is_ours, reversed(kind.__mro__))):
        for node in ast.walk(body):
            if isinstance(node, ast.AnnAssign):
                target = ast.unparse(node.target)
                if node in body.body or target.startswith("self."):
                    types[target.removeprefix("self.")] = text_of(node.annotation)
    return types


def written(item):
    if is_class(item):
        if "the constructor is not public" in " ".join((item.__doc__ or "").split()):
            return Written("")
        if function := constructor(item):
            return dataclasses.replace(written(function), result="")
        is_record = dataclasses.is_dataclass(item) or issubclass(item, tuple)
        return written_record(item) if is_record else Written()
    node = parsed(inspect.unwrap(item))
    given, types = node.args, {}
    for group in (given.posonlyargs, given.args):
        group[:] = [each for each in group if each.arg not in ("self", "cls")]
    stars = {given.vararg: "*", given.kwarg: "**"}
    for each in [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]:
        if each:
            types[stars.get(each, "") + each.arg] = text_of(each.annotation)
            each.annotation = None
    arguments = re.sub(r"=_\w+", "=...", ast.unparse(given))  # a private marker for "not given"
    return Written(f"({arguments})", types, text_of(node.returns))


def written_record(kind):
    """A dataclass or a named tuple, whose constructor has no source."""
    annotations, shown, types = attribute_types(kind), [], {}
    factories = {
        f.name: f.default_factory for f in vars(kind).get("__dataclass_fields__", {}).values()
    }
    for name, each in inspect.signature(kind).parameters.items():
        if each.kind is each.KEYWORD_ONLY and "*" not in shown:
            shown.append("*")
        factory = factories.get(name)
        default = factory() if callable(factory) else each.default
        shown.append(name if default is each.empty else f"{name}={default!r}")
        types[name] = annotations[name]
    return Written(f"({', '.join(shown)})", types)


def escaped(text):
    return re.sub(r"([*|`_\\])", r"\\\1", text)


def linked(annotation):
    """reStructuredText in which each of fnn's classes and aliases is a link."""

    def markup(word):
        if word in MEANINGS:
            return rf"\ :ref:`{word} <type-{word}>`\ "
        if word in CLASSES:
            return rf"\ :py:class:`~{CLASSES[word]}`\ "
        return escaped(word)

    return rf"\ {''.join(map(markup, WORD.split(annotation)))}\ "


def dashed(*parts):
    return " -- ".join(filter(None, parts))


def bullets(section, types, required=()):
    """The entries of a section, with a type beside each name. The `required` all get an entry."""
    described = {}
    for entry in filter(None, re.split(r"\n+(?=\S)", section)):
        names, _, text = entry.partition(":")
        described[tuple(name.strip() for name in names.split(","))] = inspect.cleandoc(text)
    known = {name.lstrip("*") for names in described for name in names}
    described |= {(name,): "" for name in required if name.lstrip("*") not in known}
    shown = {name.lstrip("*"): (name, kind) for name, kind in types.items()}

    def head(name):
        name, kind = shown.get(name.lstrip("*"), (name, ""))
        return f"**{escaped(name)}**" + (f" ({linked(kind)})" if kind else "")

    entries = (dashed(", ".join(map(head, names)), text) for names, text in described.items())
    return "\n".join("* " + entry.replace("\n", "\n  ") for entry in entries)


def with_types(docstring, signature, attributes=None):
    """A Google-style docstring, with its Args, Attributes and Returns as fields that give types."""
    sections = collections.defaultdict(str)
    for title, body in SECTION.findall(docstring + "\n"):
        sections[title] += textwrap.dedent(body).strip() + "\n"
    result = linked(signature.result) if signature.result not in ("", "None") else ""
    bodies = {
        "Parameters": bullets(sections["Args"], signature.types, required=signature.types),
        "Attributes": bullets(sections["Attributes"], attributes or {}),
        "Returns": dashed(result, inspect.cleandoc(sections["Returns"])),
    }
    shown = "".join(
        f":{title}:\n{textwrap.indent(body, '   ')}\n\n" for title, body in bodies.items() if body
    )
    rest = SECTION.sub("", docstring + "\n")
    later = re.search(r"^(Yields:|Raises:|>>> )|\Z", rest, re.M).start()
    return f"{rest[:later]}\n{shown}{rest[later:]}"


def class_docstring(kind):
    """With that of its `__init__`, where classes that share one describe its arguments."""
    own, function = inspect.cleandoc(kind.__doc__ or ""), constructor(kind)
    shared = inspect.cleandoc(function.__doc__ or "") if function else ""
    shared = re.sub(r"\A.*\.\n\n", "", shared)  # the class's own summary stands for this one
    prose = re.search(r"^[A-Z]\w+:$|^>>> |\Z", own, re.M).start()
    return "\n\n".join(filter(None, [own[:prose], shared, own[prose:]]))


def show_signature(app, what, name, item, options, signature, returns):
    # Where Sphinx finds no signature, as for a built-in's constructor, it accepts none either.
    return None if signature is None else (written(item).arguments, None)


def show_docstring(app, what, name, item, options, lines):
    if is_class(item):
        text = with_types(class_docstring(item), written(item), attribute_types(item))
        lines[:] = text.splitlines()
    elif inspect.isroutine(item):
        lines[:] = with_types("\n".join(lines), written(item)).splitlines()
    elif isinstance(item, property):
        lines += ["", f":Type: {linked(written(item.fget).result)}", ""]


def skip_member(app, what, name, item, skip, options):
    """A named tuple's fields are among its arguments, and their docstrings say nothing."""
    return True if (item.__doc__ or "").startswith("Alias for field") else None


@functools.cache
def definitions():
    """What each alias in fnn's source stands for. A few names have two meanings."""
    found = {}
    for file in sorted(Path(fnn.__file__).parent.rglob("*.py")):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.AnnAssign) and text_of(node.annotation) == "TypeAlias":
                found.setdefault(node.target.id, []).append(ast.unparse(node.value))
    return found


def first_sentence(text):
    paragraph = " ".join(inspect.cleandoc(text or "").split("\n\n")[0].split())
    return re.match(r"(`[^`]*`|.)*?(\.(?= |$)|$)", paragraph)[0]


def table(rows):
    cells = (f"   * - {name}\n     - {text}" for name, text in rows)
    return [".. list-table::", "   :widths: 30 70", "", *cells, ""]


def heading(title, rule="="):
    return [title, rule * len(title), ""]


def module_page(module):
    title, rows, entries = module.__name__, [], []
    for name, item in exported(module).items():
        if name in MEANINGS and not is_class(item):
            rows.append((linked(name), first_sentence(MEANINGS[name])))
            continue
        rows.append((f":py:obj:`~{title}.{name}`", first_sentence(item.__doc__)))
        if is_class(item):
            inherited = ":inherited-members: Module, BaseException, Sequence, tuple"
            entries += [f".. autoclass:: {name}", "   :members:", f"   {inherited}", ""]
        else:
            entries += [f".. auto{'function' if callable(item) else 'data'}:: {name}", ""]
    return [*heading(title), f".. automodule:: {title}", "", *table(rows), *entries]


def types_page():
    lines = [*heading("Types"), "What the names in the reference's annotations stand for.", ""]
    for title, group in TYPES.items():
        lines += heading(title, "-")
        for name, meaning in group.items():
            lines += [f".. _type-{name}:", "", f"``{'fnn.' * (name in fnn.__all__)}{name}``"]
            lines += [f"   {' '.join(meaning.split())}", ""]
            if len(forms := definitions().get(name, [])) == 1:
                lines += [f"   It stands for {linked(forms[0])}.", ""]
    return lines


def index_page():
    rows = [(f":doc:`{m.__name__}`", first_sentence(m.__doc__)) for m in MODULES]
    rows.append((":doc:`types`", "What `Params`, `Selector`, `ArrayLike` and other aliases mean."))
    pages = [f"   {name}" for name in [*(module.__name__ for module in MODULES), "types"]]
    about = "Only these names are public, and `fnn.__version__`, which is the release as text."
    return [
        *heading("API reference"),
        about,
        "",
        *table(rows),
        ".. toctree::",
        "   :hidden:",
        "",
        *pages,
    ]


def setup(app):
    pages = {module.__name__: module_page(module) for module in MODULES}
    (folder := Path(app.srcdir, "api")).mkdir(exist_ok=True)
    for name, lines in (pages | {"types": types_page(), "index": index_page()}).items():
        (folder / f"{name}.rst").write_text("\n".join(lines), encoding="utf-8")
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-signature", show_signature)
    app.connect("autodoc-process-docstring", show_docstring, priority=400)  # before Napoleon
