"""Runs the code in README.md and docs/, from an empty folder.

A page's `python` blocks run in order in one namespace. Each `c` block is a whole program.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARY_FOLDER = ROOT / "build" / "release" / "src"
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
PAGES_THAT_DOWNLOAD = {"heads.md"}


def blocks(page, language):
    """Yields (first line number, code)."""
    text = page.read_text()
    for match in re.finditer(rf"^( *)```{language}\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL):
        code = re.sub(rf"^{match[1]}", "", match[2], flags=re.MULTILINE)
        yield text.count("\n", 0, match.start(2)) + 1, code


def run(command, folder):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=pytest.mark.models if page.name in PAGES_THAT_DOWNLOAD else ()
        )
        for page in PAGES
        if any(blocks(page, "python"))
    ],
)
def test_python_blocks(page, tmp_path):
    # Blank lines stand in for the prose, so that a traceback has the page's line numbers.
    source = ""
    for line, code in blocks(page, "python"):
        source += "\n" * (line - 1 - source.count("\n")) + code
    (tmp_path / "page.py").write_text(source)
    run([sys.executable, "page.py"], tmp_path)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.name}:{line}")
        for page in PAGES
        for line, code in blocks(page, "c")
    ],
)
def test_c_block(code, tmp_path):
    assert (LIBRARY_FOLDER / "libmultihead.so").exists(), "`make test-python` builds the library"
    (tmp_path / "main.c").write_text(code)
    flags = ["-std=c23", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'include'}"]
    link = [f"-L{LIBRARY_FOLDER}", f"-Wl,-rpath,{LIBRARY_FOLDER}", "-lmultihead", "-lm"]
    run(["cc", *flags, "main.c", *link, "-o", "main"], tmp_path)
    run(["./main"], tmp_path)
