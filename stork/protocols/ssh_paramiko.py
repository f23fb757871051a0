"""An SSH connection carried by paramiko."""

import getpass
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

import paramiko

from stork.errors import HostDown, PermanentError, TransientError
from stork.protocols.driver import reason_of
from stork.protocols.net import CONNECT_SECONDS, Sockets
from stork.protocols.ssh import (
    ERROR_TAIL,
    KEEPALIVE_SECONDS,
    Address,
    Channel,
    Child,
    Connection,
    login_slot,
)
from stork.protocols.ssh_config import Config, KnownHost, look_up
from stork.protocols.ssh_line import Line, Packetizer

_WINDOW = 8 << 20
_PACKET = 128 << 10
_MAX_JUMPS = 8
_DEFAULT_KEYS = ("~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519")
_LOST = (paramiko.SSHException, OSError, EOFError)

# Otherwise its thread prints a traceback for each lost connection.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class ParamikoConnection(Connection):
    def __init__(self, address: Address, config_file: str | None, password: str | None) -> None:
        self._address = address
        self._config_file = config_file
        self._password = password
        self._sockets = Sockets()
        self._transports: list[paramiko.Transport] = []  # jump hosts first
        self._proxies: list[Child] = []

    def open(self) -> None:
        try:
            with login_slot(self._address.host):
                self._log_in(self._address, None, self._password, 0)
        except BaseException as error:
            self.close()
            if isinstance(error, paramiko.ssh_exception.IncompatiblePeer):
                raise PermanentError(f"{error}. Set ssh_command under [ssh] in dagman.toml.") from None
            if isinstance(error, _LOST):
                said = self._proxies[-1].error_text().strip() if self._proxies else ""
                raise HostDown(f"cannot connect: {said or reason_of(error)}") from None
            raise

    def run(self, command: str, subsystem: bool = False) -> Channel:
        try:
            channel = self._transports[-1].open_session(timeout=CONNECT_SECONDS)
            (channel.invoke_subsystem if subsystem else channel.exec_command)(command)
        except _LOST as error:
            raise TransientError(f"the server did not start the program: {reason_of(error)}") from None
        return _ParamikoChannel(channel, drain_errors=not subsystem)

    def is_alive(self) -> bool:
        return bool(self._transports) and self._transports[-1].is_active()

    def close(self) -> None:
        self._sockets.interrupt()
        for proxy in self._proxies:
            proxy.close()
        for transport in self._transports[::-1]:
            with suppress(*_LOST):
                transport.close()
        self._sockets.close()

    def _log_in(
        self, address: Address, via: paramiko.Transport | None, password: str | None, depth: int
    ) -> paramiko.Transport:
        if depth > _MAX_JUMPS:
            raise PermanentError(f"ProxyJump leads through more than {_MAX_JUMPS} hosts; is there a loop?")
        config = look_up(address, self._config_file)
        known = KnownHost(config)
        line: Any = Line(self._reach(config, via, depth))
        transport = paramiko.Transport(
            line, default_window_size=_WINDOW, default_max_packet_size=_PACKET, packetizer_class=Packetizer
        )
        self._transports.append(transport)
        transport.banner_timeout = transport.handshake_timeout = CONNECT_SECONDS
        choices = transport.get_security_options()
        choices.ciphers = sorted(choices.ciphers, key=lambda cipher: "gcm" not in cipher)
        choices.key_types = sorted(choices.key_types, key=lambda kind: not known.is_on_file(kind))
        transport.start_client(timeout=2 * CONNECT_SECONDS)
        known.check(transport.get_remote_server_key())
        _authenticate(transport, config, password)
        transport.set_keepalive(KEEPALIVE_SECONDS)
        return transport

    def _reach(
        self, config: Config, via: paramiko.Transport | None, depth: int
    ) -> socket.socket | paramiko.Channel:
        host, port = config["hostname"], config["port"]
        if via is None and (jumps := config.get("proxyjump", "none")).lower() != "none":
            for jump in jumps.split(","):
                via = self._log_in(Address.parse(jump.strip()), via, None, depth + 1)
        if via:
            return _tunnel(via, host, port)
        if command := config.get("proxycommand"):
            self._proxies.append(Child(["/bin/sh", "-c", f"exec {command}"]))
            return self._sockets.adopt(self._proxies[-1].socket)
        sock = self._sockets.connect(host, port)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # paramiko never looks for answers to its keep-alives
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 4000 * KEEPALIVE_SECONDS)
        return sock


def _tunnel(via: paramiko.Transport, host: str, port: int) -> paramiko.Channel:
    tunnel = via.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=CONNECT_SECONDS)
    close = tunnel.close

    def close_quietly() -> None:
        """The thread of the inner connection calls it last of all, and would die with a traceback."""
        with suppress(*_LOST):
            close()

    tunnel.close = close_quietly  # type: ignore[method-assign]
    return tunnel


def _authenticate(transport: paramiko.Transport, config: Config, password: str | None) -> None:
    user = config.get("user") or getpass.getuser()
    unusable: list[str] = []
    if password is not None and _accepted(transport, lambda: transport.auth_password(user, password)):
        return
    with closing(paramiko.Agent()) as agent:
        for key in _keys(config, agent, unusable):
            if _accepted(transport, lambda key=key: transport.auth_publickey(user, key)):  # type: ignore[misc]
                return
    hint = f"Add {unusable[0]} to the ssh agent" if unusable else "Check the user name and key"
    raise PermanentError(f"login refused for {user}. {hint}, or set ssh_command under [ssh] in dagman.toml.")


def _accepted(transport: paramiko.Transport, attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except paramiko.AuthenticationException as error:
        # paramiko reports a cut or silent connection as a failed login too.
        if not transport.is_active() or "timeout" in str(error):
            raise EOFError("the connection was lost during the login") from None
    return transport.is_authenticated()


def _keys(config: Config, agent: paramiko.Agent, unusable: list[str]) -> Iterator[paramiko.PKey]:
    """The configured keys, from their files or else the agent, and then the agent's others."""
    in_agent = {key.get_base64(): key for key in agent.get_keys()}
    for path in map(os.path.expanduser, config.get("identityfile") or _DEFAULT_KEYS):
        try:
            key = paramiko.PKey.from_path(path)
        except FileNotFoundError:
            continue
        except Exception:  # it has a passphrase, or a type that paramiko lacks
            unusable.append(path)
            with suppress(OSError, IndexError, KeyError), open(f"{path.removesuffix('.pub')}.pub") as file:
                yield in_agent.pop(file.read().split()[1])
        else:
            in_agent.pop(key.get_base64(), None)
            yield key
    if config.get("identitiesonly", "").lower() != "yes":
        yield from in_agent.values()


class _ParamikoChannel(Channel):
    def __init__(self, channel: paramiko.Channel, drain_errors: bool) -> None:
        self._channel = channel
        self._line: Line = channel.get_transport().sock  # type: ignore[assignment]
        self._packet = channel.out_max_packet_size - 64  # what paramiko puts in one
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
            sent = self._send_packets(data) if len(data) > self._packet else self._channel.send(bytes(data))
        except paramiko.SSHException:
            sent = 0
        if data and not sent:
            raise EOFError
        return sent

    def _send_packets(self, data: bytes) -> int:
        """A small rest is left for the next call. It never waits for the window while a packet lies unsent."""
        channel, sent = self._channel, 0
        with self._line.gathering():
            while len(data) - sent > self._packet // 2 and (not sent or channel.send_ready()):
                if not (size := channel.send(bytes(data[sent : sent + self._packet]))):
                    break
                sent += size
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
