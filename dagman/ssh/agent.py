"""The keys of the SSH agent that the configuration names. `paramiko.Agent` knows only $SSH_AUTH_SOCK."""

import socket
from collections.abc import Callable
from functools import partial

from paramiko import AgentKey, Message, SSHException

# From the agent's protocol, draft-miller-ssh-agent: each request, and the answer that it is due.
_LIST, _SIGN = (11, 12), (13, 14)
_SIGN_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}
_LARGEST_ANSWER = 256 << 10

_Ask = Callable[[tuple[int, int], bytes], Message]


def agent_keys(sock: socket.socket, path: str) -> list[AgentKey]:
    """They sign over `sock`, which the caller can interrupt and must close. No agent means no keys."""
    ask = partial(_ask, sock)
    try:
        sock.connect(path)
        answer = ask(_LIST, b"")
        return [_Key(ask, answer.get_binary(), answer.get_binary()) for _ in range(answer.get_int())]
    except (OSError, SSHException):
        return []


class _Key(AgentKey):
    def __init__(self, ask: _Ask, blob: bytes, comment: bytes) -> None:
        super().__init__(None, blob, comment.decode(errors="replace"))  # type: ignore[arg-type]
        self._ask = ask

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> bytes:  # type: ignore[override]
        request = Message().add_string(self.blob).add_string(data)
        request.add_int(_SIGN_FLAGS.get((algorithm or "").removesuffix("-cert-v01@openssh.com"), 0))
        return self._ask(_SIGN, request.asbytes()).get_binary()


def _ask(sock: socket.socket, kinds: tuple[int, int], request: bytes) -> Message:
    sock.sendall(Message().add_string(bytes(kinds[:1]) + request).asbytes())
    with sock.makefile("rb") as file:
        answer = file.read(min(int.from_bytes(file.read(4)), _LARGEST_ANSWER))
    if answer[:1] != bytes(kinds[1:]):
        raise SSHException("the SSH agent refused")
    return Message(answer[1:])
