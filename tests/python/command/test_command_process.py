"""The command as a process of its own: what it prints, imports and leaves behind."""

import io
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import multihead

RUN = ("run", "w.safetensors", "--heads", "2", "--input", "x.npy", "-o")


@pytest.fixture(autouse=True)
def layer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(multihead.__file__).parents[1]))
    layer = multihead.MultiHeadAttention(16, 2, seed=0)
    save_file(layer.state_dict(), "w.safetensors")
    np.save("x.npy", np.ones((300, 16), np.float32))
    return layer


def start(*words, first="", **options):
    """Runs the Python statements `first`, and then `python -m multihead`."""
    program = f"{first}\nimport runpy; runpy.run_module('multihead', run_name='__main__')"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", program, *words], **pipes, **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=60)
    finally:
        process.kill()
    return process.returncode, out, err.decode()


def without(*packages):
    return f"import sys; sys.modules.update(dict.fromkeys({packages}))"


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["info"], f"kernels  {multihead.get_isa()}"),
        (["run"], "against float64"),
        (["--version"], multihead.__version__),
        ([], "heads"),
        (["heads", "--help"], "--conllu"),
        (["bench", "--help"], "usage: multihead bench"),
    ],
)
def test_numpy_alone_is_enough(words, shown):
    absent = without("torch", "transformers", "safetensors", "huggingface_hub", "ml_dtypes")
    status, out, err = finish(start(*words, first=absent))
    assert (status, err) == (0, "")
    assert shown in out.decode()


def test_safetensors_need_no_torch_and_can_go_to_a_pipe(layer):
    status, out, err = finish(start(*RUN, "/dev/stdout", first=without("torch", "transformers")))
    assert status == 0, err
    assert np.array_equal(np.load(io.BytesIO(out)), layer(np.load("x.npy")))


@pytest.mark.parametrize(
    ("words", "first", "cause"),
    [
        ((*RUN, "y.npy"), without("safetensors"), "pip install 'multihead[checkpoints]'"),
        (["heads"], without("transformers"), "transformers: pip install 'multihead[heads]'"),
        (["info"], "import os; os.environ['MHA_ISA'] = 'vax'", "vax"),
        (["run", "--heads", "many"], "", "--heads"),
        (["run", "--input", "x.npy"], "", "CHECKPOINT"),
        (["walk"], "", "walk"),
    ],
)
def test_a_failure_is_one_line(words, first, cause):
    status, out, err = finish(start(*words, first=first))
    assert status in (1, 2)
    assert (out, err.count("\n")) == (b"", 1)
    assert cause in err


def test_ctrl_c_stops_a_long_c_call():
    np.save("x.npy", np.ones((1 << 20, 16), np.float32))  # many minutes of attention
    announce = (
        "import os, threading, multihead._native as native\n"
        "call = native.layer_forward\n"
        "def announced(*args):\n"
        "    threading.Timer(0.3, os.write, (1, b'!')).start()\n"
        "    return call(*args)\n"
        "native.layer_forward = announced"
    )
    process = start(*RUN, "y.npy", first=announce)
    assert process.stdout.read(1) == b"!"
    process.send_signal(signal.SIGINT)
    assert finish(process) == (-signal.SIGINT, b"", "")
    assert sorted(os.listdir()) == ["w.safetensors", "x.npy"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_the_old_output(number):
    Path("y.npy").write_text("earlier")
    interrupt = (
        "import signal, numpy\n"
        "numpy.lib.format.write_array = "
        f"lambda file, y: (file.write(b'half'), signal.raise_signal({number}))"
    )
    assert finish(start(*RUN, "y.npy", first=interrupt))[0] == -number
    assert Path("y.npy").read_text() == "earlier"
    assert sorted(os.listdir()) == ["w.safetensors", "x.npy", "y.npy"]


def test_running_out_of_space_leaves_no_file():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    first = "import sys; sys.dont_write_bytecode = True"
    status, _, err = finish(start(*RUN, "y.npy", first=first, preexec_fn=limit))
    assert (status, err.splitlines()[-1]) == (1, "multihead run: y.npy: File too large")
    assert sorted(os.listdir()) == ["w.safetensors", "x.npy"]
