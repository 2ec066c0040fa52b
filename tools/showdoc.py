"""How the site shows a definition: nbdev's way, with methods, and with no link to a source URL."""

import inspect
import re
from typing import Any

from fastcore.docments import MarkdownRenderer

# The modules that annotations come from only add noise to a signature.
QUALIFIERS = re.compile(
    r"\b(?:collections\.abc|typing|__main__|tensorcast\.\w+|torch\.(?:nn|optim)[a-z_.]*)\.(?=[A-Z])"
)


def definition(symbol: Any) -> str:
    """The signature as its notebook writes it, with the comments beside it, and the docstring."""
    text: str = MarkdownRenderer(symbol)._repr_markdown_()
    return QUALIFIERS.sub("", text)


class Renderer:
    def __init__(self, symbol: Any, name: str | None = None, title_level: int = 3) -> None:
        self.symbol, self.heading = symbol, f"{'#' * title_level} {name or symbol.__name__}"

    def _repr_markdown_(self) -> str:
        parts = [self.heading, definition(self.symbol)]
        for name, member in vars(self.symbol).items() if inspect.isclass(self.symbol) else ():
            if name.startswith("_") or not getattr(member, "__doc__", None):
                continue
            if isinstance(member, property):
                parts.append(f"**`.{name}`** {member.__doc__}")
            elif inspect.isfunction(member):
                parts.append(definition(member))
        return "\n\n".join(parts)
