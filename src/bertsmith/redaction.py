"""Keep keys and passwords out of what is shown or stored."""

import os
import re
from urllib.parse import unquote

# Not urlsplit: keys are pasted with their slashes unescaped, and fsspec chains URLs with "::".
LOGIN = re.compile(r"(?<=://)(?:[^/:@\[]+:(?!\d+/|:)[^@]*@)?(?:[^/]*@)?")
QUERY = re.compile(r"\?[\w.%-]+=.*")  # any other question mark is part of a name
SECRET_VARIABLE = re.compile(r"(AWS|COMET|DATABRICKS|MLFLOW)_\w*(KEY|PASSWORD|SECRET|TOKEN)")
ADDRESS_VARIABLE = re.compile(r"MLFLOW_TRACKING_URI|COMET_URL_OVERRIDE|(?i:(https?|all)_proxy)")
MAX_CAUSE_LENGTH = 200


def without_secrets(url: str) -> str:
    """Return a URL without its login and its query string."""
    return QUERY.sub("", LOGIN.sub("", url))


def cause_without_secrets(cause: str, *urls: str) -> str:
    """Shorten a library's message to one line, without the secrets of these URLs or of the environment.

    Libraries quote a URL whole, in parts or decoded, so each secret is looked for on its own.
    """
    secrets = [value for name, value in os.environ.items() if SECRET_VARIABLE.fullmatch(name)]
    for url in (*urls, *(value for name, value in os.environ.items() if ADDRESS_VARIABLE.fullmatch(name))):
        secrets += [*LOGIN.findall(url), *re.findall(r"=([^&]+)", "".join(QUERY.findall(url)))]
    forms = (form for secret in secrets for form in (secret, unquote(secret)))
    parts = {part for form in forms for part in re.findall(r"[^:/@\s]+", form)}
    for part in sorted(parts, key=len, reverse=True):
        cause = re.sub(rf"(?<!\w){re.escape(part)}(?!\w)", "***", cause)
    line = " ".join(cause.split()).rstrip(".")
    return line if len(line) <= MAX_CAUSE_LENGTH else f"{line[: MAX_CAUSE_LENGTH - 6]} [...]"
