"""Imports the libraries of some calls once, and forks a process for each call. Linux only.

It travels inside the pack, and call.py runs it. `backends/worker/job/fork_servers.py` is the pool's end, and lists
the messages. A call must not be able to tell it from a fresh interpreter. So only libraries are imported here, and
never the user's modules; and if they have set up what forked processes would share, the server exits, and the pool
starts each call afresh.

A short call costs mostly the pages that it touches, each of which the kernel must copy. That is why `random` and
`threading`, which do work after every fork, are imported only if a library needs them.
"""

import array
import atexit
import ctypes
import gc
import io
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

_MARK = b"_DAGMAN_LAUNCH"
_LONGEST_MESSAGE = 100_000
_ROOM_FOR_STREAMS = socket.CMSG_LEN(3 * 4)
_CHECK_SECONDS = 1.0  # how long a look at all the imported files holds good
_TWISTER_WORDS = 624  # the state of a Mersenne Twister
_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/random")
_HARMLESS_THREADS = ("jemalloc_bg_thd\n",)  # pyarrow's allocator, which prepares itself for a fork


class WarmProcess:
    """An interpreter with libraries imported, and what it takes to make a fork of it pass for a fresh one."""

    def __init__(self, libraries: Sequence[str], own_modules: Collection[str]) -> None:
        self._exit_code = 1
        self._is_call = False
        self._environment, self._folder = dict(os.environb), os.getcwd()
        self._libc = ctypes.PyDLL(None)
        self._libc.getenv.restype = ctypes.c_void_p
        self._mark_address = self._libc.getenv(_MARK)
        atexit.register(self._exit_quickly)  # before any library's, so it runs after them
        # Otherwise only its exit handler would flush what Fortran prints.
        os.putenv("GFORTRAN_UNBUFFERED_PRECONNECTED", "y")
        shared = _shared_state()
        with _capturing() as self._printed, _noting_generators(libraries) as self._unseeded:
            for name in libraries:
                # It may be an optional one, or the name of a function in a module.
                with _refusing_own_variables(), suppress(ModuleNotFoundError):
                    import_module(name)
        if not set(own_modules).isdisjoint(sys.modules):
            sys.exit("a library imports a module of the user's")
        if os.fork() == 0:  # libraries that can be forked, such as OpenBLAS, stop their threads now
            os._exit(0)
        os.wait()
        if _shared_state() - shared:
            sys.exit("a library has opened or started something")
        self._modules = set(sys.modules)
        self._python_exit, self._flush_c_streams = ctypes.pythonapi.Py_Exit, self._libc.fflush
        self._descriptors = len(os.listdir("/proc/self/fd")) - 1  # a call lacks the pool's socket
        files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
        files.discard(sys.modules["__main__"].__file__)
        self._files = _stamps([path for path in files if isinstance(path, str)])
        self._package_folders = _stamps([path for path in sys.path if path.endswith("-packages")])
        self._checked_at = time.monotonic()
        # A collection in a call would copy every page. One now would scatter free places over many, for calls to fill.
        gc.freeze()

    def is_outdated(self, within: float) -> bool:
        """Whether a library was installed or edited. An edit of the last `within` seconds may go unnoticed."""
        if _stamps(self._package_folders) != self._package_folders:
            return True
        if time.monotonic() - self._checked_at < within:
            return False
        self._checked_at = time.monotonic()
        return _stamps(self._files) != self._files

    def become_call(self, connection: int) -> str:
        """Wait for a job, take on its folder, streams and variables, and return its last argument."""
        message, descriptors = _receive(connection)
        if not message:
            os._exit(0)
        folder, numbers, count, *fields = message.split(b"\0")
        words = fields[: int(count)]
        changes = {}
        for assignment in fields[int(count) :]:
            name, _, changes[name] = assignment.partition(b"=")
        # Other processes read the variables that this one was started with, and the pool knows its jobs by this one.
        if len(mark := changes[_MARK]) <= len(self._environment[_MARK]):
            ctypes.memmove(self._mark_address, mark + b"\0", len(mark) + 1)
        for number, descriptor in zip(numbers.decode(), descriptors, strict=True):
            os.dup2(descriptor, int(number))
            os.close(descriptor)
        os.chdir(folder)
        start = words.index(b"--")
        if self.is_outdated(2 * _CHECK_SECONDS) or not _make_room(words[1:start]):
            for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and by no job
                signal.signal(ignored, signal.SIG_DFL)
            os.execve(words[0], words, self._environment | changes)
        for assignment in words[start + 1 : words.index(b"--", start + 1)]:  # the node's own `env` stands
            changes.pop(assignment.partition(b"=")[0], None)
        for name, value in changes.items():
            os.environb[name] = value
        self._move_to(os.getcwd())
        if "tempfile" in sys.modules:
            sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
        for reseed in self._unseeded:
            reseed()
        for stream, text in self._printed.items():
            os.write(stream, text)
        self._is_call = True
        return words[-1].decode()

    def _move_to(self, folder: str) -> None:
        """Each job with a sandbox has a folder of its own."""
        if folder != self._folder:
            for place, path in enumerate(sys.path):
                if f"{path}/".startswith(f"{self._folder}/"):
                    sys.path[place] = folder + path.removeprefix(self._folder)
            sys.modules["__main__"].__file__ = os.path.abspath(sys.argv[0])
            os.environ["PWD"] = folder

    def exit(self, code: int) -> None:
        """As `sys.exit`, but without unwinding first, which would free the parsed program page by page."""
        self._exit_code = code
        self._python_exit(code)

    def _exit_quickly(self) -> None:
        """Python has waited for the call's threads, and run its exit handlers. To take all the libraries apart next
        would cost more than most calls do, so only what the call has made is flushed and let go."""
        if not self._is_call:
            return
        for each in gc.get_objects():  # which leaves out the frozen ones
            if issubclass(type(each), _BUFFERED_FILES):
                with suppress(Exception):
                    each.flush()
        while next(reversed(sys.modules)) not in self._modules:
            sys.modules.popitem()
        gc.collect()
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            try:
                if stream and not stream.closed:
                    stream.flush()
            except Exception:
                self._exit_code = 120  # as Python has it
        # The exit handlers of C libraries take long, and matter only while there is a file that they might finish.
        self._flush_c_streams(None)
        try:
            if len(os.listdir("/proc/self/fd")) <= self._descriptors:
                os._exit(self._exit_code)
        finally:
            self._libc.exit(self._exit_code)


def serve(libraries: Sequence[str], own_modules: Collection[str], call: Callable[[str], int]) -> NoReturn:
    """Each forked process that gets a job gives the job's last argument to `call`, and exits with its code."""
    pool = socket.socket(fileno=os.dup(0))
    os.dup2(nothing := os.open(os.devnull, os.O_RDWR), 0)
    os.close(nothing)
    warm = WarmProcess(libraries, own_modules)
    os.chdir("/")
    # With a descriptor for the signal there is no handler, which each call would have to undo.
    libc, child_signal = ctypes.CDLL(None), ctypes.create_string_buffer(128)  # a sigset_t
    libc.sigaddset(child_signal, signal.SIGCHLD.value)
    block, unblock = signal.SIG_BLOCK.value, signal.SIG_UNBLOCK.value
    libc.sigprocmask(block, child_signal, None)
    exits = libc.signalfd(-1, child_signal, 0)
    while True:
        ready = select.select([pool.fileno(), exits], [], [])[0]
        if exits in ready:
            os.read(exits, 1 << 12)
            _report_exits(pool)
        if pool.fileno() not in ready:
            continue
        if not (order := pool.recv(16)) or warm.is_outdated(_CHECK_SECONDS):
            os._exit(0)
        # Several forks in a row, since each makes the server copy again whatever it touches next.
        pairs = [
            [end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET)] for _ in range(int(order))
        ]
        descriptors = [pool.fileno(), exits, *(end for pair in pairs for end in pair)]
        pids = []
        libc.sigprocmask(unblock, child_signal, None)
        for ours, _ in pairs:
            if (pid := os.fork()) == 0:
                socket.SocketType.detach(pool)
                for descriptor in descriptors:
                    if descriptor != ours:
                        os.close(descriptor)
                warm.exit(call(warm.become_call(ours)))
            pids.append(pid)
        libc.sigprocmask(block, child_signal, None)
        for pid, (ours, theirs) in zip(pids, pairs, strict=True):
            os.setpgid(pid, pid)
            socket.send_fds(pool, [b"spare %d" % pid], [theirs])
            os.close(ours)
            os.close(theirs)
        _report_exits(pool)  # whose signal came while it was not blocked


def _receive(descriptor: int) -> tuple[bytes, Sequence[int]]:
    """One message and its descriptors, as `socket.recv_fds` gives them, but without its layers of Python."""
    connection = socket.SocketType(-1, -1, -1, descriptor)
    message, attached, _, _ = connection.recvmsg(_LONGEST_MESSAGE, _ROOM_FOR_STREAMS)
    connection.close()
    return message, array.array("i", attached[0][2] if attached else b"")


def _report_exits(pool: socket.socket) -> None:
    """The code goes out before the process is reaped, so that no death of the server can lose it."""
    with suppress(ChildProcessError):
        while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            pid, status = exited.si_pid, exited.si_status
            pool.send(b"code %d %d" % (pid, status if exited.si_code == os.CLD_EXITED else -status))
            usage = os.wait4(pid, 0)[2]
            pool.send(b"usage %d %f %d" % (pid, usage.ru_utime + usage.ru_stime, usage.ru_maxrss))


def _nameless_file() -> int:
    """`tempfile` would import `random`, and conda's builds of Python lack `os.memfd_create`."""
    path = os.path.join(os.environ["_CONDOR_SCRATCH_DIR"], "printed")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


@contextmanager
def _capturing() -> Iterator[dict[int, bytes]]:
    """Yields what will have been printed, by the number of the stream."""
    printed: dict[int, bytes] = {}
    captures = {number: _nameless_file() for number in (1, 2)}
    for number, capture in captures.items():
        os.dup2(capture, number)
    yield printed
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)
    for number, capture in captures.items():
        os.dup2(0, number)
        with open(capture, "rb") as file:
            file.seek(0)
            if text := file.read():
                printed[number] = text


@contextmanager
def _refusing_own_variables() -> Iterator[None]:
    """Each packed job has a SLURM_JOB_ID of its own, so calls must not share what an import has made of it."""
    names, usual = os.environ.get("_DAGMAN_OWN_VARIABLES", "").split(), type(os.environ)

    class WatchedEnvironment(usual):  # type: ignore[misc,valid-type]
        def __getitem__(self, name: str) -> Any:
            if name in names:
                os._exit(1)
            return super().__getitem__(name)

    os.environ.__class__ = WatchedEnvironment if names else usual
    try:
        yield
    finally:
        os.environ.__class__ = usual


@contextmanager
def _noting_generators(libraries: Sequence[str]) -> Iterator[list[Callable[[], object]]]:
    """Yields what will give the libraries' generators the state that they would have in a fresh process."""
    reseeders: list[Callable[[], object]] = []
    if all(name.partition(".")[0] in (*sys.stdlib_module_names, "cloudpickle") for name in libraries):
        yield reseeders
        return
    import random

    seeds: dict[random.Random, object] = {}
    usual_method, usual_function = random.Random.seed, random.seed
    default = usual_function.__self__  # type: ignore[attr-defined]

    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seeds[generator] = a
        usual_method(generator, a, version)

    random.Random.seed, random.seed = seed, partial(seed, default)  # type: ignore[method-assign,assignment]
    yield reseeders
    random.Random.seed, random.seed = usual_method, usual_function  # type: ignore[method-assign]
    if seeds.pop(default, None) is not None:  # Python reseeds this one after every fork
        reseeders.append(partial(random.setstate, random.getstate()))
    reseeders += [generator.seed for generator, given in seeds.items() if given is None]
    reseeders += _reseeders_of_libraries()


def _reseeders_of_libraries() -> list[Callable[[], object]]:
    """Python reseeds only `random`'s own generator after a fork."""
    found: list[Callable[[], object]] = []
    if numpy_random := sys.modules.get("numpy.random"):
        for each in gc.get_objects():
            if issubclass(type(each), numpy_random.BitGenerator):
                if not hasattr(each, "seed_seq"):
                    sys.exit("before version 1.25, NumPy does not tell whether a generator was seeded")
                entropy = getattr(each.seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy >> 64:  # 128 bits from the system
                    found.append(partial(_reseed_numpy, each))
    if torch := sys.modules.get("torch"):
        found.append(lambda: torch.default_generator.seed())
    return found


def _reseed_numpy(generator: Any) -> None:
    """To make another of the default kind, only for its state, would take a call two milliseconds."""
    if type(generator) is sys.modules["numpy.random"].MT19937:
        key = array.array("I", os.urandom(4 * _TWISTER_WORDS))
        generator.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": _TWISTER_WORDS}}
    else:
        generator.state = type(generator)().state


def _shared_state() -> set[object]:
    """What a fork would lose, or would share with the other calls. A GPU's context shows as open devices."""
    state: set[object] = set()
    for thread in os.listdir("/proc/self/task"):
        if _read(f"/proc/self/task/{thread}/comm") not in _HARMLESS_THREADS:
            state.add(("thread", thread))
        state.update(("child", pid) for pid in _read(f"/proc/self/task/{thread}/children").split())
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the one that listed them
            if (target := os.readlink(f"/proc/self/fd/{descriptor}")) not in _HARMLESS_FILES:
                state.add(("file", target))
    state.update(("memory", row) for row in _read("/proc/self/maps").splitlines() if " rw-s " in row)
    state.update(("temporary file", name) for name in os.listdir(os.environ["_CONDOR_SCRATCH_DIR"]))
    return state


def _read(path: str) -> str:
    with suppress(FileNotFoundError, ProcessLookupError), open(path, errors="replace") as file:
        return file.read()
    return ""  # the thread has just ended


def _stamps(paths: Collection[str]) -> dict[str, int]:
    stamps = dict.fromkeys(paths, 0)
    for path in paths:
        try:
            stamps[path] = os.stat(path).st_ctime_ns
        except OSError:
            continue
    return stamps


def _make_room(outputs: Sequence[bytes]) -> bool:
    """As start.sh does. False leaves it to start.sh: for names that need decoding, and to report a fault."""
    try:
        for path in outputs:
            if b"\\" in path:
                return False
            os.makedirs(os.path.dirname(path) or b".", exist_ok=True)
            if os.path.isfile(path) or (os.path.islink(path) and not os.path.exists(path)):
                os.unlink(path)
    except OSError:
        return False
    return True
