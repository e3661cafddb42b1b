"""The manual's site. The API reference is generated from each module's `__all__`."""

import inspect
from pathlib import Path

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
napoleon_use_ivar = True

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
