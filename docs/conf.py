"""The manual's site. The API reference is generated from each module's `__all__`."""

import inspect
from pathlib import Path

import jax.numpy as jnp

import fnn

project, release = "fnn", fnn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "fnn", False
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_default_options = {"special-members": "__call__"}
autodoc_inherit_docstrings = False
napoleon_use_ivar = True


def constructor(app, what, name, item, options, signature, returns):
    """Sphinx would show the arguments of `Module.__new__`, which takes any."""
    if what == "class" and issubclass(item, fnn.Module):
        arguments = inspect.signature(item.__init__)
        shown = [p.replace(annotation=p.empty) for p in arguments.parameters.values()][1:]
        return str(inspect.Signature(shown)).replace(repr(jnp.float32), "jnp.float32"), None
    return None


def setup(app):
    app.connect("autodoc-process-signature", constructor)


reference = Path(__file__).with_name("api")
reference.mkdir(exist_ok=True)
inherited = ":inherited-members: Module, BaseException, Sequence, tuple"
modules = [fnn, *filter(inspect.ismodule, (getattr(fnn, name) for name in fnn.__all__))]
for module in modules:
    title = module.__name__
    lines = [title, "=" * len(title), "", f".. automodule:: {title}", ""]
    for name in module.__all__:
        if inspect.isclass(item := getattr(module, name)):
            lines += [f".. autoclass:: {name}", "   :members:", f"   {inherited}", ""]
        elif inspect.isfunction(item):
            lines += [f".. autofunction:: {name}", ""]
    (reference / f"{title}.rst").write_text("\n".join(lines))
pages = "".join(f"   {module.__name__}\n" for module in modules)
(reference / "index.rst").write_text(
    f"API reference\n=============\n\nOnly these names are public.\n\n"
    f".. toctree::\n   :maxdepth: 1\n\n{pages}"
)
