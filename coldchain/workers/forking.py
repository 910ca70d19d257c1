"""Workers are forked from one process that has imported what they all need, which spares each half a second.

That parent does nothing else, so it can end a worker and all that it started as soon as the flow lets go of it or dies.
"""

import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NoReturn

KIND_BYTES = 256
MOST_DESCRIPTORS = 8


class Parent:
    """Seen from the flow. It starts with the first worker, and again if it has been killed."""

    def __init__(self, module: str, environment: Callable[[], Mapping[str, str]]) -> None:
        self._module, self._environment = module, environment
        self._started: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self, kind: str, descriptors: Sequence[int]) -> "Child":
        """Returns at once, also while the parent is still importing."""
        if not self._started or self._started[0].poll() is not None:
            self.close()
            self._started = self._start()
        line, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # the child then counts as killed
            socket.send_fds(self._started[1], [kind.encode().ljust(KIND_BYTES)], [theirs.fileno(), *descriptors])
        return Child(line)

    def close(self) -> None:
        if self._started:
            process, requests = self._started
            process.kill()
            process.wait()
            requests.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        requests, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                # -P: a user's tasks.py or json.py in the working folder must not shadow a library.
                [sys.executable, "-P", "-m", self._module, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=self._environment(),
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        return process, requests


class Child:
    """Seen from the flow. It leads a process group. Its parent tells its pid, and then how it ended."""

    def __init__(self, line: socket.socket) -> None:
        self.pid: int | None = None  # until it has been forked
        self.status: Future[int] = Future()  # negative for a signal
        self._line = line
        threading.Thread(target=self._listen, daemon=True).start()

    def kill(self) -> None:
        with suppress(OSError):  # it has ended already
            self._line.shutdown(socket.SHUT_WR)
        self.status.result()

    def _listen(self) -> None:
        status: int = -signal.SIGKILL
        with self._line, self._line.makefile() as lines:
            try:
                self.pid = int(lines.readline())
                status = int(lines.readline())
            except (ValueError, OSError):  # its parent was killed, so nobody else will end it
                if self.pid:
                    _kill_group(self.pid)
        self.status.set_result(status)


def fork_on_request(requests: socket.socket) -> tuple[str, list[int]]:
    """The parent's life. Returns only in each child, with its kind and descriptors."""
    lines: dict[int, socket.socket] = {}
    waking, woken = socket.socketpair()
    waking.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waking.fileno())
    with selectors.PollSelector() as events, requests, waking, woken:
        for source in (requests, woken):
            events.register(source, selectors.EVENT_READ)
        while True:
            event = events.select()[0][0]
            if event.fileobj is woken:
                woken.recv(4096)
                _report_ends(lines, events)
            elif event.fileobj is not requests:
                events.unregister(event.fileobj)
                _kill_group(event.data)
            else:
                kind, descriptors, _, _ = socket.recv_fds(requests, KIND_BYTES, MOST_DESCRIPTORS)
                if not kind:
                    _end(lines)
                line = socket.socket(fileno=descriptors.pop(0))
                if not (pid := os.fork()):
                    _leave_parent([line, *lines.values()])
                    return kind.decode().rstrip(), descriptors
                os.setpgid(pid, pid)
                for descriptor in descriptors:
                    os.close(descriptor)
                lines[pid] = line
                events.register(line, selectors.EVENT_READ, pid)
                _tell(line, pid)


def _leave_parent(lines: Sequence[socket.socket]) -> None:
    os.setpgid(0, 0)  # as the parent does, since either may run first
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for line in lines:
        line.close()


def _report_ends(lines: dict[int, socket.socket], events: selectors.BaseSelector) -> None:
    while lines and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        pid, status = ended
        _kill_group(pid)
        with lines.pop(pid) as line:
            _tell(line, os.waitstatus_to_exitcode(status))
            with suppress(KeyError):
                events.unregister(line)


def _end(groups: Mapping[int, object]) -> NoReturn:
    for group in groups:
        _kill_group(group)
    os._exit(0)


def _tell(line: socket.socket, number: int) -> None:
    with suppress(OSError):  # the flow has died
        line.sendall(b"%d\n" % number)


def _kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # the second is macOS's word for a dead group
        os.killpg(group, signal.SIGKILL)
