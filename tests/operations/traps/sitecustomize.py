"""Faults for real worker processes. With this folder on PYTHONPATH, Python imports it as each process starts.

COLDCHAIN_TEST_TRAPS is a folder. A file `<stage>.trap` there holds `<action> <step>`, and springs once. The steps of
a stage's call are its start (0), each rename by which it commits a file, and last the sending of its result (-1).
"""

import errno
import itertools
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

STAGE_OF_CALL = {"fetch": "fetch", "convert": "convert", "freeze": "freeze", "run_grappler": "optimize"}
STAGE_OF_CALL |= {"bind": "optimize", "legalize": "optimize"}
STAGE_OF_CALL |= {"write": "quantize", "written": "quantize", "observe": "validate", "publish": "publish"}


def kill_worker():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_run():
    import psutil

    psutil.Process().parent().parent().kill()
    hang()  # only the product can end this worker now


def hang():
    time.sleep(3600)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def install(folder):
    def note_process():
        (folder / f"{os.getpid()}.worker").touch()

    note_process()
    os.register_at_fork(after_in_child=note_process)
    receive, send = Connection.recv, Connection.send
    call = {"stage": None}

    def reach(step):
        trap = folder / f"{call['stage']}.trap"
        try:
            action, wanted = trap.read_text().split()
            if int(wanted) != step:
                return
            trap.unlink()
        except FileNotFoundError:
            return
        globals()[action]()

    def receiving(connection):
        function, arguments = receive(connection)
        call.update(stage=STAGE_OF_CALL.get(function.__name__), renames=itertools.count(1))
        reach(0)
        return function, arguments

    def sending(connection, message):
        if message[0] == "result":
            reach(-1)
        send(connection, message)

    def audit(event, arguments):
        if event == "os.rename" and call["stage"] and not str(arguments[1]).endswith(".pyc"):
            reach(next(call["renames"]))

    Connection.recv, Connection.send = receiving, sending
    sys.addaudithook(audit)


if "coldchain.workers.main" in sys.orig_argv:
    install(Path(os.environ["COLDCHAIN_TEST_TRAPS"]))
