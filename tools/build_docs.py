"""Builds the manual as a site with Zensical, and fails on any warning or broken link.

The pages are first gathered at the paths that they have in the repository, so that one relative
link works both in the site and on a git host.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).resolve().parent.parent
CONFIG = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]
PAGES, SITE = ROOT / CONFIG["docs_dir"], ROOT / CONFIG["site_dir"]
SOURCES = "*.md", "LICENSE", "docs/**/*.*", "examples/*.*", "bench/results/*.*"


def gather() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    for pattern in SOURCES:
        for source in ROOT.glob(pattern):
            copy = PAGES / source.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)


def build() -> list[str]:
    """Zensical checks links between pages. It only prints the warnings about docstrings."""
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stdout + result.stderr)
    return [line for line in result.stderr.splitlines() if line != "No issues found"]


def pages_in(menu: Any) -> set[str]:
    if isinstance(menu, str):
        return {menu}
    entries = menu.values() if isinstance(menu, dict) else menu
    return {page for entry in entries for page in pages_in(entry)}


def check_menu() -> list[str]:
    listed = pages_in(CONFIG["nav"])
    pages = {page.relative_to(PAGES).as_posix() for page in PAGES.rglob("*.md")}
    return [
        *[f"{page} is in zensical.toml's nav, but does not exist" for page in listed - pages],
        *[f"{page} is missing from zensical.toml's nav" for page in pages - listed],
    ]


def check_files(page: Path) -> list[str]:
    """Links to files that are not pages must stay inside the site, and so must all it loads."""
    problems = []
    for tag, address in re.findall(r'<(\w+) [^>]*?\b(?:href|src)="([^"]*)"', page.read_text()):
        url = urlsplit(address)
        if url.scheme in ("http", "https") and tag != "a":
            problems.append(f"{page.relative_to(SITE)} loads {address} from another host")
        elif not url.scheme and url.path and not (page.parent / unquote(url.path)).is_file():
            problems.append(f"{page.relative_to(SITE)} links to {address}, which the site lacks")
    return problems


def main() -> None:
    gather()
    problems = build() + check_menu()
    for page in sorted(SITE.rglob("*.html")):
        if page.name != "404.html":  # Its links start from the server's root.
            problems += check_files(page)
    if problems:
        sys.exit("\n".join(problems))
    print(f"The site is in {SITE / 'index.html'}")


if __name__ == "__main__":
    main()
