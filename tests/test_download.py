import hashlib
import os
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

from shoehorn.convert import _commands, _download

ARCHIVE = "cifar-10-binary.tar.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/sets/")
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

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked = {}, []
        server.mirror = "--mirror", f"http://127.0.0.1:{server.server_port}/sets/"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.fixture
def publish(server, monkeypatch):
    """Puts small files on the server, and their checksums in place of the real files'."""

    def publish(name):
        published = _download.DATA_SETS[name]
        server.files = {
            file: tar_gz(cifar10_files()) if name == "cifar10" else f"{name} {file}".encode()
            for file in published.checksums
        }
        checksums = {
            file: hashlib.new(published.algorithm, content).hexdigest()
            for file, content in server.files.items()
        }
        monkeypatch.setitem(_download.DATA_SETS, name, published._replace(checksums=checksums))
        return dict(server.files)

    return publish


def test_the_command_offers_every_data_set():
    assert list(_commands.download.params[0].type.choices) == list(_download.DATA_SETS)


@pytest.mark.parametrize("name", _download.DATA_SETS)
def test_only_what_is_missing_or_wrong_is_fetched(server, publish, tmp_path, name):
    files = publish(name)
    for _ in range(2):
        assert run("download", name, tmp_path / "new", *server.mirror).exit_code == 0
        assert (contents(tmp_path / "new"), server.asked) == (files, list(files))
    write(tmp_path / "new" / server.asked[-1], b"cut")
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
    "cut short": lambda handler: handler.send(b"start", 100),
    "far larger": lambda handler: handler.send(bytes(2000)),
    "closed connection": lambda handler: None,
    "timed out": lambda handler: (handler.send(b"start", 100), handler.rfile.read()),
}


@pytest.mark.parametrize("cause", ANSWERS)
def test_a_bad_answer_is_named_and_replaces_nothing(server, tmp_path, monkeypatch, cause):
    monkeypatch.setattr(_download, "_MOST_BYTES", 1000)
    if cause == "timed out":
        monkeypatch.setattr(_download, "_TIMEOUT_SECONDS", 0.1)
    server.files[ARCHIVE] = ANSWERS[cause]
    write(tmp_path / ARCHIVE, b"earlier")
    assert_refused(run("download", "cifar10", tmp_path, *server.mirror), ARCHIVE, cause)
    assert contents(tmp_path) == {ARCHIVE: b"earlier"}


def test_fashion_mnist_does_not_replace_mnist(server, publish, tmp_path):
    files = publish("mnist")
    write_all(tmp_path, files)
    publish("fashion-mnist")
    assert_refused(run("download", "fashion-mnist", tmp_path, *server.mirror), "belongs to mnist")
    assert contents(tmp_path) == files


def test_a_mirror_is_a_web_address(tmp_path):
    assert_refused(run("download", "mnist", tmp_path, "--mirror", tmp_path), "https://")


@pytest.mark.skipif("SHOEHORN_DATASETS" not in os.environ, reason="SHOEHORN_DATASETS is not set")
@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_the_official_files_have_the_checksums(server, tmp_path, name):
    server.files = contents(Path(os.environ["SHOEHORN_DATASETS"], name))
    assert run("download", name, tmp_path, *server.mirror).exit_code == 0
    assert len(contents(tmp_path)) == 4
