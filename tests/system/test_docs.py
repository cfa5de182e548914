"""The manual's links and paths lead somewhere, and it names every page and every flag of the daemon."""

import re
from pathlib import Path

import pytest
from harness import call

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))
MANUAL = [README, ROOT / "CHANGELOG.md", *PAGES]
FOLDERS = "base client daemon hub ipc kernels mk model packaging proto scripts systemd tests".split()
SOURCES = [path for top in ["Makefile", *FOLDERS] for path in (ROOT / top, *(ROOT / top).rglob("*"))]
each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    """A link must stay within the manual, which is installed without the sources."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.resolve() in MANUAL and (not anchor or anchor in anchors(target))


@each_page
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def missing_sources(text):
    """A path may leave out its first folders, as `gemm/linear.cu` does. Folders count only in backticks."""
    files = re.findall(r"(?<![\w./*-])([\w./-]*\w\.(?:c|cc|h|cu|cuh|mk|proto|py|sh))(?![\w/])", text)
    folders = re.findall(r"`([a-z][\w/]*)/`", text) + re.findall(rf"`((?:{'|'.join(FOLDERS)})/[\w/]*\w)`", text)
    examples = {"model/arch/NAME", "program.c", "stdio.h", "benchmark_serving.py", "tests/kernels/test_NAME.c"}
    return {name for name in {*files, *folders} - examples if not any(str(s).endswith(f"/{name}") for s in SOURCES)}


def test_a_stale_path_is_noticed():
    text = "`model/gone.c`, `gone.cu`, `gone/`, `tests/gone`, make tests/gone.py; `kernels/ops.h`, `ops.h`, `sched/`"
    assert missing_sources(text) == {"model/gone.c", "gone.cu", "gone", "tests/gone", "tests/gone.py"}


@each_page
def test_the_sources_that_a_page_names_exist(page):
    assert missing_sources(page.read_text().replace("make tidy/", "make ")) == set()


def test_the_pages_that_the_sources_name_exist():
    named = {
        (str(source.relative_to(ROOT)), link)
        for source in SOURCES
        if source.is_file() and source.suffix != ".pyc"
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", source.read_text(errors="replace"))
    }
    assert named and [(source, link) for source, link in named if not leads_somewhere(README, link)] == []


def test_the_readmes_figures_are_on_the_performance_page():
    def figures(page):
        return set(re.findall(r"\| \**(\d[\d,.]*)\** (?=\|)", page.read_text()))

    assert figures(README) and figures(README) - figures(ROOT / "docs/performance.md") == set()


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in README.read_text()] == []


def test_the_flags_of_the_manual_are_those_of_the_daemon():
    listed = re.findall(r"^\| `(--[a-z-]+)", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    flags = re.findall(r"^  (--[a-z-]+) ", call("latentd", "--help").stdout, re.MULTILINE)
    assert flags and sorted(listed) == sorted(flags)
