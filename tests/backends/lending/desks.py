"""A desktop of the test's own: a real sshd whose logins see no process and no terminal of the rest of the machine."""

import fcntl
import glob
import os
import shlex
import shutil
import signal
import struct
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from tests.backends.ssh.servers import Server, why_no_server

_UNSHARE = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--mount-proc"]
_OWN_TERMINALS = "mount -t devpts -o newinstance,ptmxmode=666 none /dev/pts"
_TIOCGPTN, _TIOCSPTLCK = 0x80045430, 0x40045431


@cache
def why_no_desk():
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        return "util-linux is not installed"
    if subprocess.run([*_UNSHARE, "sh", "-c", _OWN_TERMINALS], capture_output=True).returncode:
        return "this system allows no namespaces"
    return why_no_server()


class Desk:
    def __init__(self, folder, is_starved=False):
        """Unless `is_starved`, its pools cannot lower the priority of their sessions, so they keep their share of
        a machine that other tests load."""
        signs_of_life = ("/run/systemd", "/tmp/.X11-unix", "/proc/bus")
        consoles = [path for path in glob.glob("/dev/tty[0-9]*") if os.stat(path).st_uid]
        setup = [
            _OWN_TERMINALS,
            *(f"mount -t tmpfs none {path}" for path in signs_of_life if os.path.isdir(path)),
            *(f"mount --bind /dev/full {path}" for path in consoles),
            *([] if is_starved else ["mount -o remount,bind,ro /proc"]),
        ]
        # Its first process reaps orphans until our end of its input closes. All the others die with it.
        script = f"{' && '.join(setup)} || exit; echo; exec 3<&0; cat <&3 & wait"
        self._holder = subprocess.Popen([*_UNSHARE, "sh", "-c", script], stdin=-1, stdout=-1)
        assert self._holder.stdout.readline()
        first = Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text().strip()
        self.root = Path(f"/proc/{first}/root")
        self.enter = [
            shutil.which("nsenter"),
            f"--target={first}",
            "-U",
            "-m",
            "-p",
            "--preserve-credentials",
        ]
        self.server = Server(folder, prelude=f'exec {shlex.join(self.enter)} sh -c "$SSH_ORIGINAL_COMMAND"')
        self.folder = self.server.folder
        self._descriptors, self._children = [], []

    def start(self, *words, cwd="/", **options):
        """A program of the owner's."""
        words = [*self.enter, "env", f"--chdir={cwd}", f"DAGMAN_LEND_FOLDER={self.folder}", *words]
        self._children.append(subprocess.Popen(words, text=True, **options))
        return self._children[-1]

    def run(self, *words, cwd="/"):
        process = self.start(*words, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return process.communicate()[0], process.returncode

    def load(self, cpus=1, step="/bin/true"):
        """Programs keep CPUs busy, until the function that this returns is called."""
        flag = self.folder / "loaded"
        flag.touch()
        for _ in range(cpus):
            self.start("sh", "-c", f"while [ -e {flag} ]; do {step}; done")
        return flag.unlink

    def open_terminal(self):
        """One that was last used long ago. Returns the end with the keyboard, and the shell's end."""
        keyboard = os.open(self.root / "dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY)
        fcntl.ioctl(keyboard, _TIOCSPTLCK, struct.pack("i", 0))
        (number,) = struct.unpack("i", fcntl.ioctl(keyboard, _TIOCGPTN, b"1234"))
        shell = os.open(self.root / f"dev/pts/{number}", os.O_RDWR | os.O_NOCTTY)
        os.utime(shell, (1e9, 1e9))
        self._descriptors += keyboard, shell
        return keyboard, shell

    def write_owners_file(self, data):
        """As another user, where the tests may do that."""
        draft = self.folder / "draft"
        draft.write_bytes(data)
        draft.chmod(0o644)
        if os.geteuid() == 0:
            os.chown(draft, 65534, 65534)
        return draft.replace(self.folder / "dagman-lend-ana.toml")

    def state_of(self, pid):
        """T for a stopped process, and nothing for one that has gone. One that waits in vfork for a stopped child
        stands still too, with its own signal pending."""
        with suppress(OSError):
            status = dict(
                row.split(":", 1) for row in (self.root / f"proc/{pid}/status").read_text().splitlines()
            )
            is_pending = int(status["ShdPnd"], 16) >> (signal.SIGSTOP - 1) & 1
            return "T" if is_pending else status["State"].split()[0].strip("ZX")
        return ""

    def processes_with(self, text):
        found = []
        for process in (self.root / "proc").glob("[0-9]*"):
            with suppress(OSError):
                found += [int(process.name)] if text in (process / "cmdline").read_text() else []
        return found

    def close(self):
        self.server.stop()
        self._holder.stdin.close()
        for process in (*self._children, self._holder):
            process.wait()
        self._holder.stdout.close()
        for descriptor in self._descriptors:
            os.close(descriptor)


def type_at(terminal):
    keyboard, shell = terminal
    os.write(keyboard, b"\n")
    os.read(shell, 100)
    os.read(keyboard, 100)  # the echo


def ssh_config_for(folder, **desks):
    """The path of a configuration in which each name leads to its desk."""
    known = (desk.server.client_settings(name) for name, desk in desks.items())
    (folder / "ssh_config").write_text("".join(known))
    return folder / "ssh_config"
