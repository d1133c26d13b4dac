"""The HTTP client for a running vLLM or SGLang."""

import http.client
import ipaddress
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gpuscope.errors import InputError

_ASK_S = 15
_KEY, _ADMIN_KEY = "GPUSCOPE_API_KEY", "GPUSCOPE_ADMIN_KEY"
_LARGEST_REPLY = 16 * 2**20
_SOCKET_TABLES, _LISTENING = ("/proc/net/tcp", "/proc/net/tcp6"), "0A"


class Unanswered(InputError):
    """No whole reply came, so the server may or may not have acted."""


class Server:
    """It follows no redirect and uses no proxy, so the key goes only to the address that was given."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
            usable = parts.scheme in ("http", "https") and self._host and url.isprintable() and " " not in url
        except ValueError:
            usable = False
        if not usable or not url.isascii():
            raise InputError("--server", "it is not an HTTP address", "Give one like http://127.0.0.1:8000.")
        if "@" in parts.netloc:
            raise InputError(
                "--server", "it holds a password", "Put the API key in GPUSCOPE_API_KEY instead."
            )
        self._secure, self._root = parts.scheme == "https", parts.path.rstrip("/").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._keys = {name: _key(name) for name in (_KEY, _ADMIN_KEY)}

    @property
    def is_local(self) -> bool:
        try:
            address = ipaddress.ip_address(self._host)
        except ValueError:
            return self._host == "localhost"
        return address.is_loopback or address.is_unspecified

    def local_user(self) -> int | None:
        """Who listens on its port here, if Linux shows just one user."""
        port, users = self._port or (443 if self._secure else 80), set()
        for table in _SOCKET_TABLES:
            with suppress(OSError):
                rows = map(str.split, Path(table).read_text().splitlines()[1:])
                users |= {row[7] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == _LISTENING}
        return int(users.pop()) if len(users) == 1 else None

    def ask(self, method: str, path: str, body: object = None, timeout: float = _ASK_S) -> tuple[int, str]:
        # An SGLang with an admin key takes only that for its recorders.
        controls = path.endswith(("_profile", "_record"))
        key = (self._keys[_ADMIN_KEY] if controls else "") or self._keys[_KEY]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        if body is not None:
            headers["Content-Type"] = "application/json"
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        connection = kind(self._host, self._port, timeout=timeout)
        try:
            connection.request(method, self._root + path, None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            status, text = reply.status, reply.read(_LARGEST_REPLY).decode(errors="replace")
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = f"{path} gave no answer ({getattr(error, 'strerror', None) or type(error).__name__})"
            raise Unanswered(self.url, cause, "Check the address, and that the server is up.") from None
        finally:
            connection.close()
        if status in (401, 403):
            cause = f"{path} refused the request (HTTP {status})"
            admin = f", and SGLang's --admin-api-key in {_ADMIN_KEY}" * controls
            raise InputError(self.url, cause, f"Put the server's API key in {_KEY}{admin}.")
        return status, text

    def quoted(self, status: int, text: str) -> str:
        """A reply for a message. A proxy's error page may repeat the request's headers."""
        for key in filter(None, self._keys.values()):
            text = text.replace(key, "[key]")
        said = "".join(filter(str.isprintable, " ".join(text.split())))[:200]
        return f"HTTP {status}{': ' * bool(said)}{said}"

    def read(self, path: str, timeout: float = _ASK_S) -> dict[str, Any]:
        status, text = self.ask("GET", path, timeout=timeout)
        try:
            found = json.loads(text) if status == 200 else None
        except (ValueError, RecursionError):
            return {}
        return found if isinstance(found, dict) else {}


def _key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(variable, "it holds a character that HTTP forbids", "Copy it again.")
    return key
