"""Sphinx's settings. The source folder is the whole clone, so that links work off the site too."""

import re
import statistics
import sys
from pathlib import Path

import probprim

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import comparisons

project, release, html_title = "probprim", probprim.__version__, "probprim"
root_doc = "docs/index"
include_patterns = ["docs/*.md", "examples/*.ipynb", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build", "inference", "probprim", "tests"]
extensions = [
    "matplotlib.sphinxext.plot_directive",
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinxcontrib.katex",
]

html_theme, html_show_copyright, html_copy_source = "sphinx_book_theme", False, False
html_theme_options = {
    "use_download_button": False,
    "navbar_persistent": [],
    "footer_content_items": [],
}
html_static_path, html_css_files = ["static"], ["site.css"]
# A browser draws MathML by itself, so the pages fetch no fonts or styles from elsewhere.
katex_options, katex_css_path = "output: 'mathml'", "site.css"
plot_formats, plot_html_show_formats, plot_html_show_source_link = ["svg"], False, False

default_role = "code"
autodoc_typehints, autodoc_member_order, napoleon_use_ivar = "none", "bysource", True
autodoc_inherit_docstrings = False
nb_execution_mode = "off"  # `make notebooks` runs them.
myst_enable_extensions, myst_heading_anchors = ["dollarmath", "substitution"], 3

# `{{ smc_0 }}` is the geometric mean of the first gains that `comparisons.of_smc` returns.
myst_substitutions = {
    f"{name.removeprefix('of_')}_{i}": f"{statistics.geometric_mean(gains.values()):.2g}"
    for name, compare in vars(comparisons).items()
    if name.startswith("of_")
    for i, gains in enumerate(compare().values())
    if gains
}


def without_private_fields(app, what, name, value, options, signature, returned):
    """A class with private fields is made by the library, so its constructor is not shown."""
    return ("", None) if what == "class" and re.search(r"[( ]_", signature or "") else None


def setup(app):
    app.connect("autodoc-process-signature", without_private_fields)
