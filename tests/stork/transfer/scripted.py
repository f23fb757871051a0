"""Servers that say what a test tells them to, for behaviour that the real ones cannot be made to show."""

import re
import socket
import socketserver
import threading
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, parse_headers
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    target: str
    headers: object
    body: bytes


def reply(status=200, body=b"", **headers):
    headers = {"content_length": len(body), **headers}
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items() if value is not None]
    return f"HTTP/1.1 {status} Scripted\r\n{''.join(lines)}\r\n".encode() + body


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, connection, address):
        with suppress(OSError):
            self.talk(connection)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class WebServer(Server):
    """`answer(request)` gives the bytes of a response, after which the connection is closed unannounced."""

    def __init__(self, answer, tls=None):
        self.answer, self.tls = answer, tls
        super().__init__()
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}"

    def talk(self, connection):
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True)
        with connection, connection.makefile("rb") as file:
            if line := file.readline().decode():
                headers = parse_headers(file)
                self.requests.append(Request(*line.split()[:2], headers, self.body(file, headers)))
                connection.sendall(self.answer(self.requests[-1]))

    def body(self, file, headers):
        return b"" if headers["expect"] else file.read(int(headers["content-length"] or 0))


class Relay(WebServer):
    """A real server with a habit of another. `quirk(request, forward)` gives the bytes of the response,
    and `forward(request)` the real server's."""

    def __init__(self, port, quirk):
        self._port = port
        super().__init__(lambda request: quirk(request, self._forward))

    def _forward(self, request):
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            # A refusal may come before the body is read.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(
                    request.method, request.target, request.body or None, dict(request.headers)
                )
            response = connection.getresponse()
            body = response.read()
        headers = {name.lower().replace("-", "_"): value for name, value in response.getheaders()}
        if request.method != "HEAD":
            headers |= {"transfer_encoding": None, "content_length": len(body)}
        return reply(response.status, body, **headers | {"connection": "close"})


def edited(response, pattern, replacement):
    """The bytes of a response, with a pattern replaced in its content."""
    head, _, body = response.partition(b"\r\n\r\n")
    body = re.sub(pattern, replacement, body)
    return re.sub(rb"content-length: \d+", b"content-length: %d" % len(body), head) + b"\r\n\r\n" + body


class FtpServer(Server):
    """`replies` by command; a pair is a reply and what then goes over the data connection."""

    def __init__(self, **replies):
        self.replies = {"USER": "331 Go on", "PASS": "230 In", "TYPE": "200 Fine", "CWD": "550 No", **replies}
        super().__init__()
        self.url = f"ftp://127.0.0.1:{self.port}"

    def talk(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with ExitStack() as stack, connection.makefile("rb") as file:
            connection.sendall(b"220-Welcome,\r\n 220 of you\r\n220 all\r\n")
            for line in file:
                self.requests.append(line := line.decode().rstrip("\r\n"))
                answer = self.replies.get(line) or self.replies.get(line.split()[0], "500 Unknown")
                if line == "PASV":
                    data = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                    answer = "227 Passive (0,0,0,0,{},{})".format(*divmod(data.getsockname()[1], 256))
                if isinstance(answer, tuple):
                    connection.sendall(b"150 Here\r\n")
                    with data.accept()[0] as channel:
                        channel.sendall(answer[1])
                    answer = answer[0]
                connection.sendall(f"{answer}\r\n".encode())
