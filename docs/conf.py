"""Settings for building the manual with Sphinx: `tox -e docs`."""

project = "xkern"
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme = "furo"
