"""The manual's site. `reference.py` writes the API reference."""

import sys
from pathlib import Path

import fnn

sys.path.insert(0, str(Path(__file__).parent))

project, release = "fnn", fnn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "reference"]
html_theme, html_title, html_show_copyright = "furo", "fnn", False
myst_heading_anchors = 3
default_role = "literal"
smartquotes_action = "D"  # dashes alone: the quotes of an option such as "SAME" stay straight
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # Sphinx would expand the aliases
autodoc_default_options = {
    "special-members": "__call__",
    "exclude-members": "tree_flatten, tree_flatten_with_keys, tree_unflatten",
}
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"
