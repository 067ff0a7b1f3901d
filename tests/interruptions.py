"""Killing a command at each file system operation, and simulating a full disk."""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

from click.testing import CliRunner
from fixtures import run
from workspace import command, contents

from lwrnnlm_plugin.cli.main import main

_DISK_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "shutil.rmtree")


def _run_child(arguments, prepare, sender):
    if prepare:
        prepare()
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    sender.send(result.output)
    os._exit(result.exit_code)


def start_command(arguments, prepare=None):
    """Starts a command in a fork of this process, whose kernels are loaded already.

    Returns a function that waits for its exit status and its messages.
    """
    # The threads of k2's search do not survive a fork, so it uses a fork server.
    context = multiprocessing.get_context(
        "forkserver" if "decode" in arguments else "fork"
    )
    context.set_forkserver_preload(["k2", "lwrnnlm_plugin.experiments.first_pass"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(
        target=_run_child, args=(arguments, prepare, sender), daemon=True
    )
    process.start()

    def wait():
        process.join(120)
        assert process.exitcode is not None, "the command hangs"
        sender.send("")
        return process.exitcode, receiver.recv()

    return wait


def _install_kill_hook(step):
    def hook(event, arguments):
        is_disk_event = event in _DISK_EVENTS and "trial" in str(arguments[0])
        if is_disk_event and next(counter) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    counter = itertools.count()
    sys.addaudithook(hook)


def _run_reference(output, user_files=()):
    arguments = command(output, Path("trial") / output)
    shutil.rmtree("trial", ignore_errors=True)
    run(*arguments)
    for name in user_files:
        Path("trial", output, name).write_text("kept")
    return arguments, contents("trial")


def _check_recovery(arguments, expected):
    for name, content in contents("trial").items():
        is_hidden = any(part.startswith(".") for part in Path(name).parts)
        if name in expected and not is_hidden and not name.endswith("results.json"):
            assert content == expected[name], f"{name} is partially written"
    run(*arguments)
    actual = contents("trial")
    # A cache entry is not written again, so its empty lock file can stay.
    different = [
        name for name in actual | expected if actual.get(name) != expected.get(name)
    ]
    assert all(
        name not in expected and "cache/.lwrnnlm-lock-" in name for name in different
    ), different


def check_kills(output, stride=1, overwrite=False, user_files=()):
    """Returns the number of kills before the command ran to completion."""
    arguments, expected = _run_reference(output, user_files)
    for kill_count in itertools.count():
        if not overwrite:
            shutil.rmtree("trial")
        status, message = start_command(
            arguments, partial(_install_kill_hook, kill_count * stride)
        )()
        assert all(Path("trial", output, name).exists() for name in user_files)
        _check_recovery(arguments, expected)
        if status != -signal.SIGKILL:
            assert status == 0, message
            return kill_count


def check_full_disk(output):
    """Returns the number of file size limits under which the command failed."""
    arguments, expected = _run_reference(output)
    for failure_count in itertools.count():
        shutil.rmtree("trial")
        set_limit = partial(
            resource.setrlimit, resource.RLIMIT_FSIZE, (50 * 3**failure_count,) * 2
        )
        status, message = start_command(arguments, set_limit)()
        _check_recovery(arguments, expected)
        if status == 0:
            return failure_count
        assert "Free some space" in message


def check_concurrent_runs(first, second):
    """Runs two commands into ``trial`` concurrently. The files must be of one run."""
    outcomes = []
    for arguments in (first, second):
        shutil.rmtree("trial", ignore_errors=True)
        run(*arguments)
        outcomes.append(contents("trial"))
    assert outcomes[0] != outcomes[1]
    for _ in range(5):
        waits = [start_command(arguments) for arguments in (first, second) * 2]
        for status, message in [wait() for wait in waits]:
            assert status == 0, message
        assert contents("trial") in outcomes
