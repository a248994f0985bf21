"""Starts Python programs as forks of a server that has imported the package, which takes longer than most of them run.

CUDA does not survive a fork, so on a host with a GPU each program gets a new interpreter.
"""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).parents[1]
PRELOADED = [
    "flowtt_torchrec.commands.train",
    "flowtt_torchrec.dlrm.trainer",
    "tests.distributed.pool",
    "torch._dynamo",
    "torch.distributed.run",
    "torch.utils.tensorboard",
]
FORKS = not torch.cuda.is_available()


def job_environment():
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
    }


def fork_server():
    """The `multiprocessing` context whose processes start with `PRELOADED` imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    # CUDA does not survive a fork, so the imports must find out whether there is a GPU without starting it.
    with mock.patch.dict(os.environ, job_environment(), PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        multiprocessing.forkserver.ensure_running()
    return context


def start_python(arguments, stdout, stderr, variables=None):
    """Starts `python ARGUMENTS`, which name a script or `-m` and a module. It appends its output to the two files."""
    arguments = list(map(str, arguments))
    environment = job_environment() | (variables or {})
    if FORKS:
        return Fork(arguments, environment, stdout, stderr)
    with stdout.open("a") as output, stderr.open("a") as errors:
        return subprocess.Popen([sys.executable, *arguments], env=environment, stdout=output, stderr=errors)


def run_python(*arguments):
    """As `subprocess.run` of `python ARGUMENTS`, with its output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        stdout = Path(folder, "stdout")
        stderr = Path(folder, "stderr")
        process = start_python(arguments, stdout, stderr)
        try:
            code = process.wait(300)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, code, stdout.read_text(), stderr.read_text())


def torchrun(ranks, script, *arguments):
    """Runs `script` on the ranks of one host."""
    flags = ["--standalone", f"--nproc-per-node={ranks}"]
    if FORKS:
        flags += ["--run-path", "--start-method=fork"]
    return run_python("-m", "torch.distributed.run", *flags, script, *arguments)


class Fork:
    """Has the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, environment, stdout, stderr):
        self._arguments = arguments
        self._process = fork_server().Process(target=_run_as_main, args=(arguments, environment, stdout, stderr))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return self.poll()

    def kill(self):
        self._process.kill()


def _run_as_main(arguments, environment, stdout, stderr):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    for stream, path in (sys.stdout, stdout), (sys.stderr, stderr):
        with path.open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        # `runpy` warns of a module that has been imported already.
        sys.modules.pop(arguments[1], None)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
