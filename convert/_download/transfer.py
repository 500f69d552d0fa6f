"""Fetches one file over HTTP, and goes on from where a broken connection or an earlier run ended.

urllib3 retries a request until its answer starts. An answer that breaks off is asked for again
from its first missing byte. Only the checksum says whether the parts go together.
"""

import re
import ssl
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import HTTPError, IncompleteRead, MaxRetryError, ProtocolError

from .._errors import DataError
from .._files import CHUNK_BYTES, START_BYTES, refuse_placeholder
from .._terminal import note, progress

_ADVICE = "Try again, or name another server with --mirror."

_TIMEOUT_SECONDS = 30.0
# The largest file has 170,052,171 bytes.
_MOST_BYTES = 200_000_000
# A server's Retry-After may ask for a day, which would pass for a hang.
_RETRY = Retry(
    total=5,
    backoff_factor=0.5,
    status_forcelist=[408, 429, 500, 502, 503, 504],
    raise_on_status=False,
    respect_retry_after_header=False,
)


def fetch(url: str, part: Path, checksum_error: Callable[[], str | None]) -> None:
    """Downloads the rest of `part`. `checksum_error` says what is wrong with it, if anything."""
    try:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
            _fetch(session, url, part, checksum_error)
    except DataError:
        raise
    except (requests.RequestException, HTTPError, ValueError) as error:
        size = part.stat().st_size
        kept = f" The {size:,} bytes that came are kept for the next try." if size else ""
        raise DataError(f"{url} can't be fetched: {_cause(error)}.\n{_ADVICE}{kept}") from None


def _fetch(
    session: requests.Session, url: str, part: Path, checksum_error: Callable[[], str | None]
) -> None:
    retry, furthest, may_start_over = _RETRY, part.stat().st_size, True
    while True:
        start = part.stat().st_size
        try:
            with _get(session, url, start) as response:
                resumed = response.status_code != HTTPStatus.OK
                # The server has nothing after `start`, so the file may be whole already.
                if response.status_code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    _save(url, response, part, start if resumed else 0)
            wrong = checksum_error()
            if not wrong:
                return
            if _may_be_cut(response):
                raise ProtocolError(wrong)
        except HTTPError as error:
            # A host that keeps breaking off is worth asking for as long as it gets further.
            size = part.stat().st_size
            retry = _RETRY if size > furthest else retry.increment("GET", error=error)
            furthest = max(furthest, size)
            retry.sleep()
            continue
        part.write_bytes(b"")
        if not (resumed and may_start_over):
            raise DataError(f"{url} is damaged, or is another file: {wrong}.\n{_ADVICE}")
        note(f"The parts of {url} don't go together, so it is fetched from its start.")
        retry, furthest, may_start_over = _RETRY, 0, False


def _get(session: requests.Session, url: str, start: int) -> requests.Response:
    # A range counts the bytes as they are sent, so the server must not compress them.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    # Requests would trust only its own authorities, and not one that a proxy added to the system.
    verify = ssl.get_default_verify_paths().cafile or True
    response = session.get(
        url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS, verify=verify
    )
    ranged = HTTPStatus.PARTIAL_CONTENT, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
    if response.status_code == HTTPStatus.OK or (start and response.status_code in ranged):
        return response
    response.close()
    raise DataError(f"{url} was answered with {response.status_code} {response.reason}.\n{_ADVICE}")


def _save(url: str, response: requests.Response, part: Path, start: int) -> None:
    read = partial(response.raw.read1, CHUNK_BYTES, decode_content=False)
    length = response.raw.length_remaining
    chunk = read()
    if not start:
        # An error page must not take the place of what has come so far.
        refuse_placeholder(url, chunk[:START_BYTES])
    with part.open("r+b") as file, progress(length and start + length, "B", start) as advance:
        file.truncate(file.seek(start))
        while chunk:
            file.write(chunk)
            advance(len(chunk))
            if file.tell() > _MOST_BYTES:
                file.truncate(0)
                raise DataError(f"{url} is far larger than the published file.\n{_ADVICE}")
            chunk = read()


def _may_be_cut(response: requests.Response) -> bool:
    """Whether the response may have ended before the file does, without any error."""
    if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return False
    # A server may send less than the range that was asked for.
    if match := re.fullmatch(r"bytes \d+-(\d+)/(\d+)", response.headers.get("Content-Range", "")):
        return int(match[1]) + 1 < int(match[2])
    return response.raw.length_remaining is None and not response.raw.chunked


def _cause(error: BaseException) -> str:
    """The innermost error's message. The libraries wrap the socket's error several times."""
    if isinstance(error, IncompleteRead):
        return f"it was cut short by {error.expected:,} bytes"
    inner = [error.reason] if isinstance(error, MaxRetryError) else [*error.args, error.__cause__]
    for wrapped in inner:
        if isinstance(wrapped, BaseException):
            return _cause(wrapped)
    return str(error).rstrip(".")
