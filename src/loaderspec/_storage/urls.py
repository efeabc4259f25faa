"""Telling URLs from paths."""

import os
import re

from loaderspec._errors import DataError

_URL = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+]+)://(?P<host>[^/]*)(?P<key>.*)", re.DOTALL)


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None and not location.startswith("file://")


def local_path_of(location: str | os.PathLike[str]) -> str:
    return os.path.expanduser(os.fspath(location).removeprefix("file://"))


def without_secrets(url: str) -> str:
    """Returns a URL with its scheme in lower case. It refuses a password or a signature, which logs would show."""
    match = _URL.match(url)
    assert match is not None
    scheme, host = match["scheme"].lower(), match["host"]
    # Azure writes container@account.
    has_login = "@" in host and (":" in host.partition("@")[0] or not scheme.startswith("abfs"))
    if has_login or re.search(r"\?[^/]*=", url):
        raise DataError(
            f"A {scheme}:// URL has a login or a query, which would show in logs. Give the bare URL, and put "
            "credentials in the provider's environment variables or files."
        )
    return f"{scheme}://{host}{match['key']}"


def before_pattern(url: str) -> str | None:
    """Returns the folder in which a URL's glob pattern begins, or None if it has no pattern."""
    match = re.match(r"([^/]+//[^/]*(?:/[^/*?[]*)*)/[^/]*[*?[]", url)
    return match and match[1]
