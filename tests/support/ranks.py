"""Run a script on several ranks, over loopback."""

import os
import subprocess
import sys


def torchrun(processes, script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command += map(str, (script, *arguments))
    return subprocess.check_output(command, text=True, env=os.environ | loopback, timeout=300)
