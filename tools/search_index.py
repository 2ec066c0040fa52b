"""The site's search index. Quarto's own skips lists and tables before a page's first heading."""

import json
from collections.abc import Iterator
from pathlib import Path

from bs4 import BeautifulSoup


def records(file: Path, site: Path) -> Iterator[dict[str, str]]:
    """One record for the page's opening, and one for each section and reference entry."""
    main = BeautifulSoup(file.read_text("utf-8"), "html.parser").main
    address, title = file.relative_to(site).as_posix(), main.h1.get_text()
    # Of an internals page only the opening counts. The rest would outrank the pages for users.
    unwanted = "nav, h1, script" + ", pre, section" * address.startswith("internals/")
    for element in main.select(unwanted):
        element.extract()
    found = []
    for section in reversed(main.select("section[id]")):
        heading = section.extract().find(["h2", "h3", "h4"]).extract().get_text()
        found.append((f"{address}#{section['id']}", heading, section))
    for href, heading, element in [(address, "", main), *reversed(found)]:
        text = " ".join(element.get_text().split())
        yield {"objectID": href, "href": href, "title": title, "section": heading, "text": text}


def write_index(site: Path) -> None:
    index = [record for file in sorted(site.rglob("*.html")) for record in records(file, site)]
    (site / "search.json").write_text(json.dumps(index), "utf-8")
