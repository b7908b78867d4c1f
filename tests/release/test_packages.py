"""Each way to install the Python package, into a fresh environment and run outside the checkout."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

USE_THE_LAYER = """
import importlib.resources, importlib.util, sys
import numpy as np
import multihead

assert multihead.__file__.startswith(sys.prefix), multihead.__file__
assert importlib.util.find_spec("torch") is None
for data in ["py.typed", "bench/workloads.csv", "heads/page/report.html"]:
    assert importlib.resources.files("multihead").joinpath(data).is_file(), data

rng = np.random.default_rng(0)
x = rng.standard_normal((9, 32), np.float32)
weights = {f"W_{name}.weight": rng.standard_normal((32, 32), np.float32) / 6 for name in "qkvo"}
layer = multihead.MultiHeadAttention(32, 2)
layer.load_state_dict(weights)

q, k, v = ((x @ weights[f"W_{n}.weight"].T).reshape(9, 2, 16).swapaxes(0, 1) for n in "qkv")
odds = np.exp(q @ k.swapaxes(1, 2) / 4)
heads = odds / odds.sum(-1, keepdims=True) @ v
expected = heads.swapaxes(0, 1).reshape(9, 32) @ weights["W_o.weight"].T
np.testing.assert_allclose(layer(x[None])[0], expected, atol=1e-5)
"""


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # Paths relative to the source let ccache, if present, compile the library once for all builds.
    environment |= {"SKBUILD_BUILD_DIR": "build/wheel", "CCACHE_BASEDIR": str(folder)}
    environment |= {"TMPDIR": str(folder)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_and_use(requirement, folder):
    venv.create(folder / "venv", symlinks=True)
    python, command = folder / "venv/bin/python", folder / "venv/bin/multihead"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", requirement, folder=folder)
    run(python, "-c", USE_THE_LAYER, folder=folder)
    assert "portable" in run(command, "info", folder=folder)
    run(command, "run", folder=folder)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, folder=folder)
    return folder


def test_wheel(dist, tmp_path):
    (wheel,) = dist.glob("multihead-*-abi3-*.whl")
    install_and_use(wheel, tmp_path)


def test_sdist(dist, tmp_path):
    (sdist,) = dist.glob("multihead-*.tar.gz")
    install_and_use(sdist, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a Git checkout")
def test_git_url(tmp_path):
    install_and_use(f"git+{ROOT.as_uri()}", tmp_path)
