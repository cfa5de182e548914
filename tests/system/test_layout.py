"""Includes run one way between the top-level folders."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MAY_INCLUDE = {
    "base": set(),
    "kernels": {"base"},
    "hub": {"base"},
    "model": {"kernels", "hub", "base"},
    "ipc": {"proto", "base"},
    "daemon": {"model", "kernels", "ipc", "proto", "base"},
    "client": {"hub", "ipc", "proto", "base"},
}
CUDA_HEADER = re.compile(r"(cuda|cublas|cub/|nccl|cooperative_groups|kernels/cuda/)")


def includes(folder):
    """Each (file, header), with both as paths from the root where the header is the project's."""
    sources = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".cc", ".h", ".cu", ".cuh")]
    assert sources
    for path in sources:
        for header in re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', path.read_text(), re.MULTILINE):
            yield str(path.relative_to(ROOT)), "client/include/" + header if header.startswith("latent/") else header


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_a_folder_includes_only_those_below_it(folder):
    forbidden = {*MAY_INCLUDE, "proto", "tests", ".."} - MAY_INCLUDE[folder] - {folder}
    assert [(file, header) for file, header in includes(folder) if header.split("/")[0] in forbidden] == []


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_cuda_stays_in_its_folder(folder):
    uses = [(file, header) for file, header in includes(folder) if CUDA_HEADER.match(header)]
    assert [(file, header) for file, header in uses if not file.startswith("kernels/cuda/")] == []


def test_only_the_models_tool_knows_the_hub():
    users = {file for file, header in includes("model") if header.startswith("hub/")}
    assert {file for file in users if not file.startswith("model/tool/")} == set()


def test_the_model_knows_no_socket():
    assert [(file, header) for file, header in includes("model") if header in ("sys/socket.h", "sys/un.h")] == []


def test_no_files_include_each_other():
    graph = graphlib.TopologicalSorter()
    for folder in MAY_INCLUDE:
        for file, header in includes(folder):
            graph.add(file, header)
    assert len(list(graph.static_order())) > 100  # it raises CycleError with the files


def test_shared_code_names_no_architecture():
    is_inside = re.compile(r"model/arch/\w+/").match
    uses = [(file, header) for folder in MAY_INCLUDE for file, header in includes(folder) if is_inside(header)]
    assert [(file, header) for file, header in uses if not is_inside(file)] == []
