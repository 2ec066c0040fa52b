"""Write README.md from nbs/index.ipynb. nbdev's own README would link to a site with no address."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def from_root(markdown: str) -> str:
    return re.sub(r"\]\((\S+?\.ipynb)", r"](nbs/\1", markdown)


def readme() -> str:
    parts = ["<!-- Generated from nbs/index.ipynb by `make export`. Edit that notebook. -->"]
    for cell in json.loads((ROOT / "nbs/index.ipynb").read_text("utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            parts.append(from_root(source))
        elif not source.startswith("#|"):
            parts.append(f"```python\n{source}\n```")
        for output in cell.get("outputs", ()):
            if "text" in output:
                parts.append(f"```text\n{''.join(output['text'])}```")
            else:
                parts.append(from_root("".join(output["data"]["text/markdown"])))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "README.md").write_text(readme(), "utf-8")
