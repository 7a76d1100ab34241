"""Writes api.md from the docstrings, and support.md from the registry."""

import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import xkern
from xkern import estimators, kernels, plugin, testing

NOTICE = "<!-- Written by python docs/generate.py. -->\n"


def signature(item):
    """Without annotations, which mostly say that any array will do."""
    try:
        full = inspect.signature(item)
    except ValueError:
        return ""
    bare = [x.replace(annotation=x.empty) for x in full.parameters.values() if x.name != "self"]
    public = [x for x in bare if not x.name.startswith("_")]
    text = str(full.replace(parameters=public, return_annotation=full.empty))
    return re.sub(r"<(?:class|function) '?([\w.]+)[^>]*>", r"\1", text)


def prose(item):
    """The docstring as Markdown. A name above an indented paragraph becomes a list item."""
    text = inspect.cleandoc(item.__doc__ or "")
    text = re.sub(r"^([\w, ]+)\n {4}(?=\S)", r"- `\1`: ", text, flags=re.MULTILINE)
    return text + "\n"


def entry(name, item):
    made_by_users = item not in (xkern.Transport, xkern.Barycenter)
    yield f"### {name}\n"
    if made_by_users and (arguments := signature(item)):
        yield f"```text\n{name}{arguments}\n```\n"
    yield prose(item)
    for member, value in vars(item).items() if inspect.isclass(item) else ():
        described = inspect.isfunction(value) or isinstance(value, property)
        if described and not member.startswith("_") and value.__doc__:
            arguments = signature(value) if inspect.isfunction(value) else ""
            yield f"`{member}{arguments}`: {prose(value)}"


def api():
    parts = [NOTICE, "# API reference\n"]
    for module in (xkern, kernels, estimators, plugin, testing):
        parts += [f"## {module.__name__}\n", prose(module)]
        for name in module.__all__:
            if callable(item := getattr(module, name)):
                parts += entry(name, item)
    return "\n".join(parts)


def support():
    ours = (e for e in entry_points(group="xkern.backends") if e.dist.name == "xkern")
    backends = sorted((e.load() for e in ours), key=lambda b: (-b.priority, b.name))

    def row(title, cell):
        return f"| {title} | {' | '.join(map(cell, backends))} |"

    def names(values, otherwise):
        return ", ".join(sorted(values)) if values else otherwise

    def offer(primitive):
        return lambda b: "yes" if primitive in b.planners else "blocks" if b.graph_builder else ""

    primitives = sorted({name for backend in backends for name in backend.planners})
    lines = [
        NOTICE,
        "# Support\n",
        "What each bundled [backend](backends.md) offers. Where a cell is empty, a fused primitive "
        "runs as simpler\nones, and any other goes to the next backend.\n",
        row("", lambda b: f"`{b.name}`"),
        "|---" * (len(backends) + 1) + "|",
        row("priority", lambda b: str(b.priority)),
        row("devices", lambda b: names(b.devices, "any")),
        row("arrays", lambda b: names(b.namespaces, "any")),
        row("first for", lambda b: names(b.first_for, "")),
        row("takes `device=`", lambda b: "yes" if b.scheduler else ""),
        *(row(f"`{primitive}`", offer(primitive)) for primitive in primitives),
    ]
    return "\n".join(lines) + "\n"


PAGES = {"api.md": api, "support.md": support}

if __name__ == "__main__":
    for page, make in PAGES.items():
        Path(__file__).with_name(page).write_text(make())
