"""How the site shows a definition: as its notebook writes it, with no link to a source URL."""

import ast
import importlib
import inspect
import re
import textwrap
import warnings
from typing import Any

MODULES = ("tensorcast", "tensorcast.fastai", "tensorcast.lightning")


def definition(function: Any, name: str, doc: str | None) -> str:
    """The signature, with the comments beside it, and then `doc`."""
    source = textwrap.dedent(inspect.getsource(function))
    node: Any = ast.parse(source).body[0]
    head = "\n".join(source.splitlines()[node.lineno - 1 : node.body[0].lineno - 1])
    head = re.sub(r"^def \w+\((\n\s+)?(?:(?:self|cls)(?:,\s*|(?=\))))?", rf"{name}(\1", head)
    return f"```python\n{head.rstrip().removesuffix(':').removesuffix(' -> None')}\n```\n\n{doc}"


class Renderer:
    def __init__(self, symbol: Any, name: str | None = None, title_level: int = 3) -> None:
        self.name, self.level = symbol.__name__, title_level

    def _repr_markdown_(self) -> str:
        with warnings.catch_warnings(action="ignore"):  # They would be shown on the page
            modules = [*map(importlib.import_module, MODULES)]
        symbol = next(getattr(m, self.name) for m in modules if self.name in m.__all__)
        members = vars(symbol) if inspect.isclass(symbol) else {"__init__": symbol}
        maker = members.get("__init__") or members.get("__new__")
        parts = [f"{'#' * self.level} {self.name}"]
        parts.append(definition(maker, self.name, symbol.__doc__) if maker else symbol.__doc__)
        for name, member in members.items():
            public = not name.startswith("_") and getattr(member, "__doc__", None)
            if public and isinstance(member, property):
                parts.append(f"```python\n.{name}\n```\n\n{member.__doc__}")
            elif public and inspect.isfunction(member):
                parts.append(definition(member, f".{name}", member.__doc__))
        return "\n\n".join(parts)
