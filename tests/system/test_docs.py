"""The manual's links lead somewhere, and it names every page and every flag of the daemon."""

import re
from pathlib import Path

import pytest
from harness import call

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in README.read_text()] == []


def test_the_flags_of_the_manual_are_those_of_the_daemon():
    listed = re.findall(r"^\| `(--[a-z-]+)", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    flags = re.findall(r"^  (--[a-z-]+) ", call("latentd", "--help").stdout, re.MULTILINE)
    assert flags and sorted(listed) == sorted(flags)
