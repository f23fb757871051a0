"""A scheduler that one shell started reaches servers as the shell that made each request would."""

import os
from base64 import b64encode

from stork import access
from tests.stork.queue.support import PATIENCE, Gate, end_of, kill_scheduler, put, stork, when
from tests.stork.servers import storage  # noqa: F401


def keep_busy(queue, web):
    gate = Gate()
    queue.copy(web.offer("busy", b"x", gate), "busy")
    assert gate.reached.wait(PATIENCE)


def test_credentials_that_came_after_the_scheduler_are_used_and_survive_it(queue, web, monkeypatch):
    keep_busy(queue, web)
    gate = Gate()
    with monkeypatch.context() as shell:
        shell.setenv("NETRC", str(put("netrc", "machine 127.0.0.1 login ana password secret").absolute()))
        number = queue.copy(web.offer("a", b"x", gate), "a")
    assert gate.reached.wait(PATIENCE)
    kill_scheduler(queue.folder)
    assert end_of(queue, number).ok
    logins = [headers["Authorization"] for headers in web.headers["a"]]
    assert logins == [f"Basic {b64encode(b'ana:secret').decode()}"] * 2


def test_a_retry_takes_up_mended_settings_from_its_own_folder(queue, web):
    keep_busy(queue, web)
    number = queue.copy(web.offer("a", b"x", 403), "a")
    assert end_of(queue, number).state == "failed"
    put("elsewhere/token", "sesame")
    put("elsewhere/dagman.toml", f'[http]\ntoken_files = {{ "{web.host}" = "token" }}')
    assert stork("retry", number, "--wait", "--queue", queue.folder, cwd="elsewhere").returncode == 0
    assert web.headers["a"][-1]["Authorization"] == "Bearer sesame"


def test_each_request_keeps_its_s3_endpoint_and_corrected_keys_count_at_once(
    storage,  # noqa: F811
    open_queue,
    new_web,
    monkeypatch,
):
    bucket, down = storage.store("s3"), new_web()
    monkeypatch.delenv("DAGMAN_SETTINGS")
    queue = open_queue()
    put("a")
    with monkeypatch.context() as shell:
        shell.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        refused = end_of(queue, queue.copy("a", bucket.url("here")))
        shell.setenv("AWS_ENDPOINT_URL", down.url(""))
        elsewhere = queue.copy("a", "s3://other/there")
    assert refused.state == "failed"
    queue.retry(refused.id)
    assert end_of(queue, refused.id).ok
    assert bucket.names() == ["here"]
    attempts = queue.status(elsewhere)[0].attempts
    later = when(queue, elsewhere, lambda status: status.attempts > attempts + 1 or status.finished)
    assert "refused" in later.error


def test_a_new_key_does_not_keep_the_session_token_of_the_old(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "old")
    access.adopt({"AWS_ACCESS_KEY_ID": "new"})
    assert (os.environ["AWS_ACCESS_KEY_ID"], os.environ.get("AWS_SESSION_TOKEN")) == ("new", None)
