"""`multihead bench` from end to end, on tiny shapes. Nothing here depends on speed."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import multihead
from multihead.bench.process import PEERS, Pool, missing_packages
from multihead.bench.results import Run
from multihead.cli import main

DRIVER = os.environ.get("MULTIHEAD_BENCH_DRIVER")
needs_driver = pytest.mark.skipif(not DRIVER, reason="MULTIHEAD_BENCH_DRIVER is not set")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TINY = "forward,1,2,2,8,8,8"
INFERENCE = [
    "forward,2,4,2,33,33,16,causal",
    "forward,2,2,2,9,40,8,padding,0,tokens-first",
    "forward,2,4,2,1,70,16",
    "forward,1,2,2,20,30,8,local-7,0,heads-first,alibi",
    "layer,2,2,2,17,17,8,documents-3",
    "step,1,4,2,1,50,8,causal",
]
OTHERS = [
    "forward,1,2,1,12,12,8,random,0,heads-first,softcap",
    "forward,3,2,2,5,12,8,lengths,0,tokens-first,sinks",
    "backward,1,2,1,64,64,8,window-40,0.1",
    "layer-backward,2,2,1,9,9,8,bias",
]


def test_every_contender_agrees_with_the_formula(tmp_path, capsys):
    peers = [name for name in PEERS if name != "flex" and not missing_packages(name)]
    words = ["--case", *INFERENCE, *OTHERS, "--dtype", "f32", "bf16", "--peer", *peers]
    words += ["--rounds", "1", "--threads", "1", "--json", str(tmp_path / "run.json")]
    assert main(["bench", *words, *(["--driver", DRIVER] if DRIVER else [])]) == 0

    run = Run.from_json((tmp_path / "run.json").read_text())
    assert [entry for result in run.results for entry in result.faults] == []
    assert all(result.ours("c" if DRIVER else None) for result in run.results)
    for result in run.of("f32")[: len(INFERENCE)]:
        assert all(result.best_path(name) for name in [*peers, "numpy"]), result.entries
    assert INFERENCE[0] in capsys.readouterr().out


def test_a_sweep_needs_no_peer(capsys):
    assert main(["bench", "--sweep", "3", "--peer", "--interface", "numpy", "--rounds", "1"]) == 0
    assert "3 shapes, of which a peer can do 0" in capsys.readouterr().out


def test_a_crash_of_ours_is_reported_and_fails_the_run(tmp_path, capsys):
    driver = tmp_path / "driver"
    driver.write_text("#!/bin/sh\necho 'no luck' >&2; exit 1\n")
    driver.chmod(0o755)
    words = ["--case", TINY, "--peer", "--interface", "c", "--driver", str(driver)]
    assert main(["bench", *words]) == 1
    assert "ours: C: crashed: no luck" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--case gtp2", "no workload 'gtp2'"),
        ("--case forward,1,2", "not a shape"),
        ("--case forward,1,3,2,8,8,8", "not a multiple of kv_heads"),
        ("--case gpt2 --family decode", "no case"),
        ("--interface c", "needs --driver"),
        ("--sweep --case gpt2", "--sweep replaces"),
    ],
)
def test_bad_arguments_name_their_cause(words, cause, capsys):
    assert main(["bench", *words.split()]) == 1
    assert cause in capsys.readouterr().err


def states_of_processes_in(folder):
    states = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink().is_relative_to(folder):
                states.append((process / "stat").read_text().rpartition(")")[2].split()[0])
        except OSError:  # it has ended, or is someone else's
            continue
    return states


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@needs_proc
def test_an_idle_contender_is_stopped():
    with Pool(None, {}) as pool:
        for name in "qkv":
            (pool.folder / f"{name}.in").write_bytes(bytes(4 * 2 * 8 * 8))
        assert pool.process("numpy", 0).ask(f"load {TINY} f32 1 0")["seconds"] > 0
        assert eventually(lambda: states_of_processes_in(pool.folder) == ["T"])
    assert states_of_processes_in(pool.folder) == []


@needs_proc
def test_an_interrupt_leaves_no_process_and_no_file(tmp_path):
    words = ["--case", TINY, "--peer", "--interface", "numpy", "--rounds", "99999"]
    package_folder = Path(multihead.__file__).parent.parent
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(package_folder)}
    with subprocess.Popen(
        [sys.executable, "-m", "multihead", "bench", *words], env=environment
    ) as p:
        started = eventually(lambda: states_of_processes_in(tmp_path))
        p.send_signal(signal.SIGINT)
    assert started
    assert p.returncode == 128 + signal.SIGINT
    assert states_of_processes_in(tmp_path) == list(tmp_path.iterdir()) == []


@needs_driver
@pytest.mark.parametrize(
    ("report", "expected"), [("0.01", "GFLOP/s"), ("memory", "MB allocated"), ("balance", "tasks")]
)
def test_the_driver_runs_alone(report, expected):
    command = [DRIVER, f"swin {TINY}", "bf16", "4", report]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["swin", TINY]
    assert all(expected in line for line in lines)
