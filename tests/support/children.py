"""Run a function in a forked child that may be capped, or killed partway."""

import multiprocessing
import os
import resource
import signal
import sys
import traceback
from pathlib import Path


def in_a_child(function, *, seconds=60, extra_memory=None, file_bytes=None, killed_at=None):
    """Return the child's exit status. `killed_at` counts its changes to files."""

    def run():
        if extra_memory is not None:
            pages = int(Path("/proc/self/statm").read_text().split()[0])
            resource.setrlimit(
                resource.RLIMIT_AS, (pages * resource.getpagesize() + extra_memory,) * 2
            )
        if file_bytes is not None:  # A write past it fails, as on a full disk.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
        if killed_at is not None:
            sys.addaudithook(_killer(killed_at))
        try:
            function()
        except BaseException:
            sending.send(traceback.format_exc())
            os._exit(1)
        os._exit(0)

    context = multiprocessing.get_context("fork")
    receiving, sending = context.Pipe(False)
    child = context.Process(target=run)
    child.start()
    child.join(seconds)
    is_late = child.is_alive()
    child.kill()
    child.join()
    assert not receiving.poll(), receiving.recv()
    assert not is_late, f"It took over {seconds} s."
    return child.exitcode


def _killer(left):
    def hook(event, arguments):
        nonlocal left
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("os.rename", "os.link", "os.remove")) and (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    return hook
