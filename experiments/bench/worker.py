"""One group of the measurements of `oribi bench`, as a program: `python -m` this with GROUP SECONDS DEVICES.

It ends when its standard input closes, and so with the command.
"""

import logging
import os
import sys
import threading

from oribi.experiments import cli
from oribi.experiments.bench.findings import print_findings


def _end_with_the_command() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    cli.prepare_process()
    logging.getLogger("oribi").setLevel(logging.ERROR)
    threading.Thread(target=_end_with_the_command, daemon=True).start()
    print_findings(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]) or None)
