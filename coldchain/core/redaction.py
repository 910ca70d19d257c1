"""Keeps credentials out of messages, logs and manifests.

What is secret follows from the text and the environment alone, so every process comes to the same answer.
"""

import os
import re
from urllib.parse import quote, quote_plus

HIDDEN = "***"
SHORTEST_SECRET = 6  # hiding a value such as "1" or "true" would mangle every message

_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL"
    r"|(TOKEN|APIKEY|(?<![A-Z])(KEY|PASS|PW|AUTH|SAS|SIG|SIGNATURE))(?![A-Z])(?!.*_(BUCKET|DIR|FILE|NAME|PATH|URL)$)",
    re.IGNORECASE,
)
# In these schemes, what comes before an "@" is a repository or a container.
_NOT_A_USER = "".join(f"(?<!{scheme}://)" for scheme in ("hf", "abfs", "abfss", "az", "github"))
_USER = re.compile(
    rf"""(?<=://){_NOT_A_USER}
    (?: [^\s/:@\[]{{0,256}} : (?!\d*/|:\w+://) [^\s@]{{0,2048}} @ (?:[^\s/]{{0,2048}}@)?  # a password may hold / or @
      | [^\s/?]{{1,2048}} @ )""",
    re.VERBOSE,
)
_QUERY = r"""[^\s"'<>`]*[^\s"'<>`.,:;)\]]"""  # ends before the punctuation of the sentence around it
_URL_QUERY = re.compile(rf"(://[^\s?]{{0,2048}})\?{_QUERY}")
_PATH_QUERY = re.compile(rf"(?<=\S)\?[\w.%-]+={_QUERY}")  # HTTP clients quote a request without its host


def redact(text: str) -> str:
    """The text without the user info and query string of any URL, and without the environment's secrets."""
    text = _USER.sub("", _hide_secrets(text))
    return _PATH_QUERY.sub("", _URL_QUERY.sub(r"\1", text))


def _hide_secrets(text: str) -> str:
    values = [os.environ[name] for name in os.environ if _SECRET_NAME.search(name)]
    for value in sorted(values, key=len, reverse=True):
        # GOOGLE_APPLICATION_CREDENTIALS and its like say where a secret is, which people need to see.
        if len(value) >= SHORTEST_SECRET and not os.path.exists(value):  # noqa: PTH110 (Path raises on long names)
            plain = os.fsencode(value)
            for spelling in (value, quote(plain), quote(plain, safe=""), quote_plus(plain)):
                text = text.replace(spelling, HIDDEN)
    return text
