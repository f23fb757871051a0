"""An SSH connection carried by paramiko, which hands over to the user's `ssh` where it falls short.

paramiko knows no Kerberos, security keys, host certificates or master connections, and fewer algorithms.
So its refusal is never the last word: `ssh` gets a try, and once that has worked for a host, it goes first.
"""

import logging
import shutil
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial

import paramiko

from dagman.common.transfer_errors import HostDown, PermanentError, TransientError, reason_of
from dagman.ssh.agent import agent_keys
from dagman.ssh.by_command import Child, CommandConnection, arguments_for, unattended_ssh
from dagman.ssh.config import HostConfig
from dagman.ssh.connection import (
    CONNECT_SECONDS,
    ERROR_TAIL,
    KEEPALIVE_SECONDS,
    Address,
    SshChannel,
    SshConnection,
    failure_from,
)
from dagman.ssh.known_hosts import KnownHost
from dagman.ssh.sockets import Sockets

_WINDOW = 8 << 20
_PACKET = 128 << 10
_SENT_PACKET = 32 << 10  # the most that OpenSSH takes; paramiko sends one packet for each call
_MAX_JUMPS = 8
_LOST = (paramiko.SSHException, OSError, EOFError)
# paramiko's lists of algorithms, each with the setting that limits it.
_ALGORITHMS = {
    "ciphers": "ciphers",
    "digests": "macs",
    "kex": "kexalgorithms",
    "key_types": "hostkeyalgorithms",
}

# sshd drops logins at random once ten are under way.
_logins: defaultdict[str, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(6))
_reached_only_by_ssh: set[tuple[Address, str | None]] = set()

# Otherwise its thread prints a traceback for each lost connection.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _LostDuringLogin(EOFError):
    """Also how sshd answers too many keys."""


class ParamikoConnection(SshConnection):
    def __init__(self, address: Address, config_file: str | None, password: str | None) -> None:
        self._address = address
        self._config_file = config_file
        self._password = password
        self._sockets = Sockets()
        self._children: list[Child] = []
        self._proxy: Child | None = None
        self._transport: paramiko.Transport | None = None
        self._by_ssh: CommandConnection | None = None

    def open(self) -> None:
        try:
            self._open()
        except BaseException as error:
            self.close()
            if not isinstance(error, _LOST):
                raise
            said = self._proxy.error_text().strip() if self._proxy else ""
            failure = failure_from(said or reason_of(error))
            if isinstance(failure, HostDown):
                raise HostDown(f"cannot connect: {failure.reason}") from None
            raise failure from None

    def run(self, command: str, subsystem: bool = False) -> SshChannel:
        if self._by_ssh:
            return self._by_ssh.run(command, subsystem)
        assert self._transport
        try:
            channel = self._transport.open_session(timeout=CONNECT_SECONDS)
            (channel.invoke_subsystem if subsystem else channel.exec_command)(command)
        except _LOST as error:
            if subsystem and "Channel closed" in str(error) and self.is_alive():
                raise PermanentError(f"the server does not offer {command} to this account") from None
            raise TransientError(f"the server did not start the program: {reason_of(error)}") from None
        return _ParamikoChannel(channel, drain_errors=not subsystem)

    def is_alive(self) -> bool:
        if self._by_ssh:
            return self._by_ssh.is_alive()
        return bool(self._transport and self._transport.is_active())

    def close(self) -> None:
        self._sockets.interrupt()
        if self._by_ssh:
            self._by_ssh.close()
        self._close_transport()

    def _close_transport(self) -> None:
        for child in self._children:
            child.close()
        if self._transport:
            with suppress(*_LOST):
                self._transport.close()
        self._sockets.close()

    def _open(self) -> None:
        if not shutil.which("ssh"):
            return self._log_in(HostConfig.without_ssh(self._address, self._config_file))
        config = self._look_up(self._address)
        self._refuse_endless_jumps(config)
        if self._password is not None:  # which cannot be handed to ssh
            return self._log_in(config)
        host = (self._address, self._config_file)
        if config.needs_openssh or host in _reached_only_by_ssh:
            return self._hand_over()
        try:
            self._log_in(config)
        except PermanentError:
            self._hand_over(on_answer=partial(_reached_only_by_ssh.add, host))
        except _LostDuringLogin:
            self._hand_over()

    def _hand_over(self, on_answer: Callable[[], object] | None = None) -> None:
        self._close_transport()
        self._by_ssh = CommandConnection(self._address, unattended_ssh(self._config_file), on_answer)
        if self._sockets.interrupted:
            raise TransientError("interrupted")

    def _start(self, arguments: list[str]) -> Child:
        self._children.append(child := Child(arguments))
        self._sockets.adopt(child.socket)
        return child

    def _look_up(self, address: Address) -> HostConfig:
        command = [*unattended_ssh(self._config_file), "-G", *arguments_for(address)]
        with closing(self._start(command)) as ssh:
            return HostConfig.read(address, ssh)

    def _refuse_endless_jumps(self, config: HostConfig) -> None:
        """Each ssh would start another, until the machine is full of them."""
        for _ in range(_MAX_JUMPS):
            if not (jumps := config.expand(config.get("proxyjump"))):
                return
            config = self._look_up(Address.parse(jumps.partition(",")[0]))
        raise PermanentError(f"ProxyJump leads through more than {_MAX_JUMPS} hosts; is there a loop?")

    def _log_in(self, config: HostConfig) -> None:
        known = KnownHost(config)
        with _logins[self._address.host]:
            self._transport = transport = paramiko.Transport(
                self._reach(config), default_window_size=_WINDOW, default_max_packet_size=_PACKET
            )
            transport.banner_timeout = transport.handshake_timeout = CONNECT_SECONDS
            _choose_algorithms(transport, config, known)
            try:
                transport.start_client(timeout=2 * CONNECT_SECONDS)
            except paramiko.ssh_exception.IncompatiblePeer as error:
                raise PermanentError(f"{error}. Log in with a key, so that ssh can connect.") from None
            known.check(transport.get_remote_server_key())
            self._authenticate(transport, config)
        transport.set_keepalive(KEEPALIVE_SECONDS)

    def _reach(self, config: HostConfig) -> socket.socket:
        if jumps := config.expand(config.get("proxyjump")):
            # As ssh does it. So all of OpenSSH is there for the jump hosts, which often want a second factor.
            earlier, _, last = jumps.rpartition(",")
            tunnel = [*(("-J", earlier) if earlier else ()), "-W", f"[{config.host}]:{config.port}"]
            ssh = unattended_ssh(self._config_file)
            self._proxy = self._start([*ssh, *tunnel, *arguments_for(Address.parse(last))])
        elif command := config.get("proxycommand"):
            self._proxy = self._start(["/bin/sh", "-c", f"exec {config.expand(command)}"])
        if self._proxy:
            return self._proxy.socket
        sock = self._sockets.connect(config.host, config.port)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # paramiko never looks for answers to its keep-alives
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 4000 * KEEPALIVE_SECONDS)
        return sock

    def _authenticate(self, transport: paramiko.Transport, config: HostConfig) -> None:
        def further_methods(method: Callable[..., list[str]], secret: object) -> list[str]:
            """What else the server wants, having taken `secret`."""
            try:
                return method(config.user, secret)
            except paramiko.AuthenticationException as error:
                # paramiko reports a cut or silent connection as a failed login too.
                if not transport.is_active() or "timeout" in str(error):
                    raise _LostDuringLogin("the connection was lost during the login") from None
                return []
            except paramiko.SSHException:  # the agent would not sign, or no kind of signature suits both
                raise _LostDuringLogin("the key could not be used") from None

        if self._password is not None:
            further_methods(transport.auth_password, self._password)
        if not transport.is_authenticated() and config.get("pubkeyauthentication") not in ("false", "no"):
            with closing(self._sockets.adopt(socket.socket(socket.AF_UNIX))) as agent_socket:
                for key in _keys(config, agent_keys(agent_socket, config.agent_socket)):
                    if further_methods(transport.auth_publickey, key) and self._password is not None:
                        further_methods(transport.auth_password, self._password)
                    if transport.is_authenticated():
                        break
        if not transport.is_authenticated():
            secret = "key" if self._password is None else "password"
            raise PermanentError(f"login refused for {config.user}. Check the user name and {secret}.")


def _choose_algorithms(transport: paramiko.Transport, config: HostConfig, known: KnownHost) -> None:
    """Only those that ssh would use; first the fastest cipher, and the kinds of host key that are on file."""
    choices = transport.get_security_options()
    for kind, setting in _ALGORITHMS.items():
        if allowed := config.get(setting):
            if not (usable := [name for name in getattr(choices, kind) if name in allowed.split(",")]):
                raise PermanentError(f"paramiko has none of the {setting} in the ssh configuration")
            setattr(choices, kind, usable)
    choices.ciphers = sorted(choices.ciphers, key=lambda cipher: "gcm" not in cipher)
    choices.key_types = sorted(choices.key_types, key=lambda kind: not known.is_on_file(kind))
    transport.use_compression(config.get("compression") == "yes")


def _keys(config: HostConfig, agent: list[paramiko.AgentKey]) -> Iterator[paramiko.PKey]:
    """The configured keys, from their files or else the agent, and then the agent's others."""
    in_agent = {key.get_base64(): key for key in agent}
    for path in config.paths("identityfile"):
        try:
            key = paramiko.PKey.from_path(path)
        except Exception:  # only its public half is here, it has a passphrase, or paramiko lacks its type
            with suppress(OSError, LookupError, ValueError), open(f"{path.removesuffix('.pub')}.pub") as file:
                yield in_agent.pop(file.read().split()[1])
        else:
            in_agent.pop(key.get_base64(), None)
            yield key
    if config.get("identitiesonly") != "yes":
        yield from in_agent.values()


class _ParamikoChannel(SshChannel):
    def __init__(self, channel: paramiko.Channel, drain_errors: bool) -> None:
        self._channel = channel
        self._errors = b""
        # Unread errors would use up the window and stop the output too.
        self._drain = threading.Thread(target=self._keep_errors, daemon=True) if drain_errors else None
        if self._drain:
            self._drain.start()

    def _keep_errors(self) -> None:
        with suppress(*_LOST):
            while data := self._channel.recv_stderr(1 << 16):
                self._errors = (self._errors + data)[-ERROR_TAIL:]

    def send(self, data: bytes) -> int:
        try:
            sent = self._channel.send(bytes(data[:_SENT_PACKET]))
        except paramiko.SSHException:
            sent = 0
        if data and not sent:
            raise EOFError
        return sent

    def recv(self, limit: int) -> bytes:
        try:
            return self._channel.recv(limit)
        except paramiko.SSHException:
            raise EOFError from None

    def close_input(self) -> None:
        self._channel.shutdown_write()

    def exit_status(self) -> int | None:
        with suppress(*_LOST):
            while self.recv(1 << 16):
                pass
        status = self._channel.recv_exit_status()
        if self._drain:
            self._drain.join()
        return status if status >= 0 else None

    def error_text(self) -> str:
        return self._errors.decode(errors="replace")

    def close(self) -> None:
        with suppress(*_LOST):
            self._channel.close()
