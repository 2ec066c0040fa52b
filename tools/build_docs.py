"""Build the site in `_docs/`, and check every link in it and in the README."""

import os
import re
import shutil
import subprocess
import sys
from html import escape
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup

from tools.search_index import write_index

ROOT = Path(__file__).parents[1]
SITE = ROOT / "_docs"
OUTSIDE = {"https://quarto.org"}  # Links that leave the site. The check is offline, so list each
# Quarto loads these from a CDN for any page with an HTML output. The tables here need neither.
WIDGET_SCRIPTS = re.compile(r"<script[^>]*(?:requirejs@|jquery@|>define\('jquery').*?</script>")
WRAPPED = """main :is(:not(pre) > code, pre:not(.definition) > code > span, .signature p, .type,
    .cell-output code:not([data-columns]))"""
TOO_WIDE = re.compile(r"\S{29}")  # A phone's line may be no wider than this
CONTENTS = """<nav class="narrow-contents">
<details><summary>On this page</summary><ul>{}</ul></details></nav>"""
NO_QUARTO = """The site needs Quarto. Get it from https://quarto.org, or from conda-forge:
  micromamba create -y -p .quarto-env -c conda-forge quarto
  micromamba run -p ./.quarto-env make docs"""


class Page(HTMLParser):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self.links: list[str] = []
        self.ids: set[str | None] = {""}
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.ids.add(dict(attrs).get("id"))
        self.links += [value for name, value in attrs if name in ("href", "src") and value]


def changelog_page() -> str:
    """The changelog, with its heading as the page's title, and with links within the site."""
    heading, _, changes = (ROOT / "CHANGELOG.md").read_text("utf-8").partition("\n")
    title = heading.removeprefix("# ")
    return f"---\ntitle: {title}\n---\n" + changes.replace("](nbs/", "](")


def finished(html: str) -> str:
    """A page that a narrow screen can show whole. `styles.scss` does the rest."""
    page = BeautifulSoup(WIDGET_SCRIPTS.sub("", html), "html.parser")
    if len(links := page.select("#TOC > ul > li > a")) > 4:  # Quarto hides its own on a phone
        items = "".join(f'<li><a href="{x["href"]}">{escape(x.get_text())}</a></li>' for x in links)
        contents = BeautifulSoup(CONTENTS.format(items), "html.parser")
        page.select("main > header")[0].insert_after(contents)
    for table in page.select("main table"):  # A row becomes a list of labelled cells
        labels = [heading.get_text() for heading in table.select("thead th")]
        for row in table.select("tbody tr"):
            for cell, label in zip(row.select("td"), labels, strict=False):
                cell["data-label"] = label
    for output in page.select(".cell-output pre > code"):  # Text wraps; wide columns scroll
        if any(len(line) > 37 and "  " in line.strip() for line in output.get_text().split("\n")):
            output["data-columns"] = ""
    for line in page.select("pre:not(.definition) > code > span"):  # It wraps within its block
        if indent := re.match(" +", line.get_text()):
            line["style"] = f"--hang: {indent.end() + 2}ch"
    for code in page.select(WRAPPED):
        if not TOO_WIDE.search(code.get_text()):
            continue
        for text in code.find_all(string=True):  # It may wrap between names, not inside one
            first, *others = re.split(r"(?<=[(\[=])(?=\w|$)|(?<=[\w)\]][./])(?=[A-Za-z_])", text)
            text.replace_with(first, *(x for part in others for x in (page.new_tag("wbr"), part)))
    return str(page)


def dead_links() -> list[str]:
    pages = {file: Page(file) for file in SITE.rglob("*.html")}
    links = [(file, link) for file, page in pages.items() for link in page.links]
    readme = ROOT / "README.md"
    links += [(readme, link) for link in re.findall(r"\]\((.*?)\)", readme.read_text("utf-8"))]

    def works(file: Path, link: str) -> bool:
        url = urlsplit(link)
        if url.scheme or url.netloc:
            return url.scheme == "data" or link in OUTSIDE
        target = (file.parent / unquote(url.path)).resolve() if url.path else file
        return target.is_file() and (target not in pages or url.fragment in pages[target].ids)

    print(f"checked {len(links)} links on {len(pages)} pages and in the README")
    return [f"{file.relative_to(ROOT)}: {link}" for file, link in links if not works(file, link)]


if __name__ == "__main__":
    if not shutil.which("quarto"):
        sys.exit(NO_QUARTO)
    shutil.rmtree(ROOT / "_proc", ignore_errors=True)
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    nbdev = Path(sys.executable).with_name("nbdev-proc-nbs")
    subprocess.run([nbdev], cwd=ROOT, env=environment, check=True)
    (ROOT / "_proc/changelog.md").write_text(changelog_page(), "utf-8")
    subprocess.run(["quarto", "render", "--quiet"], cwd=ROOT / "_proc", check=True)
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.move(ROOT / "_proc/_docs", SITE)
    for page in SITE.rglob("*.html"):
        page.write_text(finished(page.read_text("utf-8")), "utf-8")
    write_index(SITE)
    sys.exit("\n".join(f"dead link in {link}" for link in dead_links()) or None)
