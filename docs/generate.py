"""Writes api.md from the docstrings, and support.md from the registry."""

import ast
import inspect
import re
from importlib import import_module
from importlib.metadata import entry_points
from itertools import pairwise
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


def prose(docstring):
    """As Markdown. A name above an indented paragraph becomes a list item."""
    text = inspect.cleandoc(docstring or "")
    text = re.sub(r"^([\w, ]+)\n {4}(?=\S)", r"- `\1`: ", text, flags=re.MULTILINE)
    return text + "\n"


def attributes(body):
    """The docstrings that follow assignments, also in `__init__`. Python does not keep them."""
    found = {}
    for statement, following in pairwise([*body, None]):
        match statement, following:
            case (
                ast.Assign(targets=[target]) | ast.AnnAssign(target=target),
                ast.Expr(ast.Constant(str(docstring))),
            ):
                found[ast.unparse(target).removeprefix("self.")] = docstring
            case ast.FunctionDef(name="__init__"), _:
                found |= attributes(statement.body)
    return found


def home(module, name):
    """The statements of the file that defines `name`. A class's `__module__` may not tell."""
    tree = ast.parse(inspect.getsource(module))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and name in (x.name for x in node.names):
            return home(import_module(node.module), name)
    return tree.body


def members(module, cls):
    """The label and the docstring of each attribute, and then of each property and method."""
    for statement in home(module, cls.__name__):
        if isinstance(statement, ast.ClassDef) and statement.name == cls.__name__:
            yield from attributes(statement.body).items()
    for name, value in vars(cls).items():
        if isinstance(value, property):
            yield name, value.__doc__
        elif inspect.isfunction(value):
            yield name + signature(value), value.__doc__


def entry(module, name, prefix=""):
    item, title = getattr(module, name), prefix + name
    yield f"### {title}\n"
    if inspect.ismodule(item):
        yield prose(item.__doc__)
        for inner in item.__all__:
            yield from entry(item, inner, f"{title}.")
    elif not callable(item):
        yield f"```text\n{title} = {item!r}\n```\n"
        yield prose(attributes(home(module, name)).get(name))
    else:
        made_by_users = item not in (xkern.Transport, xkern.Barycenter, plugin.BlockCall)
        if made_by_users and (arguments := signature(item)):
            yield f"```text\n{title}{arguments}\n```\n"
        yield prose(item.__doc__)
        for label, docstring in members(module, item) if inspect.isclass(item) else ():
            if docstring and not label.startswith("_"):
                yield f"`{label}`: {prose(docstring)}"


def api():
    parts = [NOTICE, "# API reference\n"]
    modules = (xkern, kernels, estimators, plugin, testing)
    for module in modules:
        parts += [f"## {module.__name__}\n", prose(module.__doc__)]
        for name in module.__all__:
            if getattr(module, name) not in modules:
                parts += entry(module, name)
    return "\n".join(part for part in parts if part.strip())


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
    primitives = [name for name in primitives if not name.endswith(("_keeping", "_given"))]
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
