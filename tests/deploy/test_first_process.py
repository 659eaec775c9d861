import signal
import subprocess
import sys

# The kernel treats process 1 as if it ignored every signal for which it has no handler.
AS_PROCESS_ONE = """
import os, signal
from persist3.cli import app as cli

signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.getpid = lambda: 1
cli.app = lambda **_: signal.raise_signal(signal.SIGTERM)
cli.main()
"""


def test_sigterm_stops_a_container_that_is_still_starting():
    done = subprocess.run([sys.executable, "-c", AS_PROCESS_ONE])
    assert done.returncode == 128 + signal.SIGTERM
