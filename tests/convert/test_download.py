import gzip
import hashlib
import os
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from data_files import (
    STAND_INS,
    assert_refused,
    cifar10_files,
    contents,
    converted,
    run,
    tar_gz,
    write,
    write_all,
)

from shoehorn.convert import _commands
from shoehorn.convert._download import transfer
from shoehorn.convert._download.published import DATA_SETS
from shoehorn.convert._files.staging import resumable

ARCHIVE = "cifar-10-binary.tar.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("/sets/")[2]
        self.server.asked.append(name)
        answer = self.server.files.get(name)
        if callable(answer):
            answer(self)
        elif answer is None:
            self.send_error(404)
        else:
            self.send(answer, len(answer))

    def send(self, content, promised=None):
        self.send_response(200)
        if promised is not None:
            self.send_header("Content-Length", str(promised))
        self.end_headers()
        self.wfile.write(content)

    def send_range(self, content, most=None, ranges=True):
        """Breaks off after `most` bytes."""
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if ranges else 0
        self.server.starts.append(start)
        if start >= len(content):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - start))
        # As servers do that go by the suffix.
        self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(content[start:][:most])

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", 1, 0))
        self.rfile.close()
        self.connection.close()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(transfer, "_RETRY", transfer._RETRY.new(total=2, backoff_factor=0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.starts = {}, [], []
        server.mirror = "--mirror", f"http://127.0.0.1:{server.server_port}/sets/"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.fixture
def publish(server, monkeypatch):
    """Puts small files on the server, and their checksums in place of the real files'."""

    def publish(name):
        published = DATA_SETS[name]
        server.files = {
            file: tar_gz(cifar10_files()) if name == "cifar10" else f"{name} {file}".encode()
            for file in published.checksums
        }
        checksums = {
            file: hashlib.new(published.algorithm, content).hexdigest()
            for file, content in server.files.items()
        }
        monkeypatch.setitem(DATA_SETS, name, published._replace(checksums=checksums))
        return dict(server.files)

    return publish


def test_the_command_offers_every_data_set():
    assert list(_commands.download.params[0].type.choices) == list(DATA_SETS)


@pytest.mark.parametrize("name", DATA_SETS)
def test_only_what_is_missing_or_wrong_is_fetched(server, publish, tmp_path, name):
    files = publish(name)
    for _ in range(2):
        assert run("download", name, tmp_path / "new", *server.mirror).exit_code == 0
        assert (contents(tmp_path / "new"), server.asked) == (files, list(files))
    write(tmp_path / "new" / server.asked[-1], gzip.compress(b"cut")[:-3])
    assert run("download", name, tmp_path / "new", *server.mirror).exit_code == 0
    assert (contents(tmp_path / "new"), server.asked) == (files, [*files, list(files)[-1]])


def test_the_folder_goes_to_the_converter_as_it_is(server, publish, tmp_path):
    publish("cifar10")
    run("download", "cifar10", tmp_path / "in", *server.mirror)
    clean = converted("convert_cifar10", write_all(tmp_path / "b", cifar10_files()), tmp_path / "c")
    assert converted("convert_cifar10", tmp_path / "in", tmp_path / "out") == clean


def test_a_redirect_is_followed(server, publish, tmp_path):
    def redirect(handler):
        handler.send_response(302)
        handler.send_header("Location", "/sets/moved")
        handler.end_headers()

    files = publish("cifar10")
    server.files = {ARCHIVE: redirect, "moved": lambda handler: handler.send(files[ARCHIVE])}
    assert run("download", "cifar10", tmp_path, *server.mirror).exit_code == 0
    assert contents(tmp_path) == files


ANSWERS = {
    **STAND_INS,
    "c32a1d4ab5d03f1284b67883e8d87530": b"other bytes",
    "404": None,
    "503": lambda handler: handler.send_error(503),
    "cut short": lambda handler: handler.send(b"start", 100),
    "reset": Handler.reset,
    "far larger": lambda handler: handler.send(bytes(2000)),
    "closed connection": lambda handler: None,
    "timed out": lambda handler: (handler.send(b"start", 100), handler.rfile.read()),
}


@pytest.mark.parametrize("cause", ANSWERS)
def test_a_bad_answer_is_named_and_replaces_nothing(server, tmp_path, monkeypatch, cause):
    monkeypatch.setattr(transfer, "_MOST_BYTES", 1000)
    if cause == "timed out":
        monkeypatch.setattr(transfer, "_TIMEOUT_SECONDS", 0.1)
    server.files[ARCHIVE] = ANSWERS[cause]
    write(tmp_path / ARCHIVE, b"earlier")
    assert_refused(run("download", "cifar10", tmp_path, *server.mirror), ARCHIVE, cause)
    kept = {f".{ARCHIVE}.c32a1d4a.part": b"start"} if cause in ("cut short", "timed out") else {}
    assert contents(tmp_path) == {ARCHIVE: b"earlier"} | kept
    assert len(server.asked) <= 4


def in_turn(*answers):
    """The last is given from then on."""
    left = list(answers)
    return lambda handler: (left.pop(0) if len(left) > 1 else left[0])(handler)


def sending(content, most=None, ranges=True):
    return lambda handler: handler.send_range(content, most, ranges)


WHOLE = tar_gz(cifar10_files())
OTHER = WHOLE[::-1]
FLAKY = {
    "breaks off more often than there are retries": (
        [sending(WHOLE, 9000)],
        list(range(0, len(WHOLE), 9000)),
    ),
    "is busy, and resets": (
        [lambda own: own.send_error(503), sending(WHOLE, 700), Handler.reset, sending(WHOLE)],
        [0, 700],
    ),
    "ignores ranges": ([sending(WHOLE, 700), sending(WHOLE, ranges=False)], [0, 0]),
    "gives no length": ([lambda own: own.send(WHOLE[:700]), sending(WHOLE)], [700]),
    "changes its file": ([sending(OTHER, 700), sending(WHOLE)], [0, 700, 0]),
    "had a longer file": (
        [sending(OTHER * 2, len(WHOLE) + 1), sending(WHOLE)],
        [0, len(WHOLE) + 1, 0],
    ),
}


@pytest.mark.parametrize("habit", FLAKY)
def test_the_file_arrives_from_a_server_that(server, publish, tmp_path, habit):
    files, (answers, starts) = publish("cifar10"), FLAKY[habit]
    server.files[ARCHIVE] = in_turn(*answers)
    result = run("download", "cifar10", tmp_path, *server.mirror)
    assert (result.exit_code, contents(tmp_path), server.starts) == (0, files, starts)


@pytest.mark.parametrize("page", [False, True])
def test_a_later_run_goes_on_where_one_gave_up(server, publish, tmp_path, page):
    files = publish("cifar10")
    failure = sending(STAND_INS["HTML"], ranges=False) if page else Handler.reset
    server.files[ARCHIVE] = in_turn(sending(WHOLE, 700), failure)
    assert_refused(run("download", "cifar10", tmp_path, *server.mirror))
    assert not (tmp_path / ARCHIVE).exists()
    server.files[ARCHIVE], server.starts = sending(WHOLE), []
    assert run("download", "cifar10", tmp_path, *server.mirror).exit_code == 0
    assert (contents(tmp_path), server.starts) == (files, [700])


def test_two_downloads_do_not_write_one_file(server, tmp_path):
    with resumable(tmp_path / ARCHIVE, f".{ARCHIVE}.c32a1d4a.part"):
        assert_refused(run("download", "cifar10", tmp_path, *server.mirror), "Another command")
    assert not server.asked


def test_the_environments_proxy_is_used(server, publish, tmp_path, monkeypatch):
    files = publish("cifar10")
    monkeypatch.setenv("no_proxy", "other")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.server_port}")
    server.files[ARCHIVE] = lambda own: own.send(WHOLE if own.path.startswith("http:") else b"")
    assert run("download", "cifar10", tmp_path, *server.mirror).exit_code == 0
    assert contents(tmp_path) == files


@pytest.mark.parametrize(
    "mine", [gzip.compress(b"KMNIST", mtime=0), b"\0\0\x08\3unzipped"], ids=["gzip", "IDX"]
)
def test_unknown_data_is_replaced_only_by_force(server, publish, tmp_path, mine):
    files = publish("mnist")
    path = write(tmp_path / "t10k-images-idx3-ubyte.gz", mine)
    assert_refused(run("download", "mnist", tmp_path, *server.mirror), path, "--force")
    assert contents(tmp_path) == {path.name: mine}
    assert run("download", "mnist", tmp_path, *server.mirror, "--force").exit_code == 0
    assert contents(tmp_path) == files


def test_fashion_mnist_does_not_replace_mnist(server, publish, tmp_path):
    files = publish("mnist")
    write_all(tmp_path, files)
    publish("fashion-mnist")
    assert_refused(run("download", "fashion-mnist", tmp_path, *server.mirror), "belongs to mnist")
    assert contents(tmp_path) == files


def test_a_mirror_is_a_web_address(tmp_path):
    assert_refused(run("download", "mnist", tmp_path, "--mirror", tmp_path), "https://")


@pytest.mark.slow
@pytest.mark.skipif("SHOEHORN_DATASETS" not in os.environ, reason="SHOEHORN_DATASETS is not set")
@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_the_official_files_have_the_checksums(server, tmp_path, name):
    server.files = contents(Path(os.environ["SHOEHORN_DATASETS"], name))
    assert run("download", name, tmp_path, *server.mirror).exit_code == 0
    assert len(contents(tmp_path)) == 4
