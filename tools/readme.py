"""Write README.md from nbs/index.ipynb. nbdev's own README would link to a site with no address."""

import base64
import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
CHART = "nbs/speed_up.png"


def from_root(markdown: str) -> str:
    return re.sub(r"\]\((\S+?\.ipynb)", r"](nbs/\1", markdown).replace("](../", "](")


def cells() -> list[dict[str, Any]]:
    return [*json.loads((ROOT / "nbs/index.ipynb").read_text("utf-8"))["cells"]]


def chart() -> bytes:
    """The page's one picture."""
    outputs = [output.get("data", {}) for cell in cells() for output in cell.get("outputs", ())]
    (picture,) = (data["image/png"] for data in outputs if "image/png" in data)
    return base64.b64decode(picture)


def readme() -> str:
    parts = ["<!-- Generated from nbs/index.ipynb by `make export`. Edit that notebook. -->"]
    for cell in cells():
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            parts.append(from_root(source))
        elif not source.startswith("#|"):
            parts.append(f"```python\n{source}\n```")
        for output in cell.get("outputs", ()):
            if "text" in output:
                parts.append(f"```text\n{''.join(output['text'])}```")
            elif "image/png" in output["data"]:
                parts.append(f"![{re.findall('fig-alt: (.*)', source)[0]}]({CHART})")
            else:
                parts.append(from_root("".join(output["data"]["text/markdown"])))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "README.md").write_text(readme(), "utf-8")
    (ROOT / CHART).write_bytes(chart())
