"""--upload: a copy of a finished run, at any URL that fsspec can write to."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec
from fsspec.core import split_protocol
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import get_protocol

from bertsmith.data.places import counted
from bertsmith.errors import InputError
from bertsmith.redaction import LOGIN, cause_without_secrets, without_secrets
from bertsmith.report.card import CARD_FILE, is_sealed
from bertsmith.runtime.files import lies_in

log = logging.getLogger(__name__)

S3 = ("s3", "s3a")


def check_destination(url: str, out: Path) -> None:
    """Looks at classes only: making a file system may already connect."""
    option = f"--upload {without_secrets(url)}"
    if not url or re.match(r"(?!file:)\w{2,}:/(?!/)", url):
        raise InputError(f"{option} is not a URL. Give one such as s3://bucket/folder, or a local folder.")
    *wrappers, target = url.split("::")
    protocol = split_protocol(target)[0] or "file"
    for wrapper in wrappers:
        _file_system_class(wrapper.partition("://")[0], option)
    kind = _file_system_class(protocol, option)
    if protocol in S3 and LOGIN.sub("", target) != target:
        raise InputError(f"{option}: S3 takes no keys in the URL. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    if protocol in S3 and not split_protocol(target)[1].strip("/"):
        raise InputError(f"{option} names no bucket. Give a URL such as s3://bucket/folder.")
    if issubclass(kind, LocalFileSystem):
        local = Path(kind._strip_protocol(target))
        if lies_in(local, out):
            raise InputError(f"{option} is inside --out {out}. Choose a folder outside it.")
        if not (nearest := next(filter(os.path.lexists, (local, *local.parents)))).is_dir():
            raise InputError(f"{option}: {nearest} is no folder. Choose another folder.")


def upload(folder: Path, names: Sequence[str], url: str) -> None:
    try:
        sent = _send(folder, names, url)
    except Exception as error:  # each backend has exceptions of its own
        cause = cause_without_secrets(str(error), url) or type(error).__name__
        raise OSError(
            f"The upload to {without_secrets(url)} failed: {cause}. The result in {folder} is whole. "
            "Running the same command again retries only the upload."
        ) from None  # a traceback would show the cause with its secrets
    log.info(f"Uploaded {counted(sent, 'file')} to {without_secrets(url)}")


def _file_system_class(protocol: str, option: str) -> Any:
    try:
        return fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InputError(f"{option} has an unknown protocol. Use s3://, file:// or another of fsspec's.") from None
    except ImportError as error:
        remedy = "pip install 'bertsmith[s3]'" if protocol in S3 else error
        raise InputError(f"{option} needs a package that is not installed: {remedy}") from None


def _send(folder: Path, names: Sequence[str], url: str) -> int:
    protocol, sent = get_protocol(url), 0
    remote, root = fsspec.url_to_fs(url, skip_instance_cache=True, **(_s3_settings() if protocol in S3 else {}))
    root, mark, query = root.partition("?") if protocol in ("http", "https") else (root, "", "")
    for name in names:
        path = f"{root.rstrip('/')}/{name}"
        if name == CARD_FILE and not _may_replace_card(remote, path + mark + query, folder / name):
            log.warning(f"{name} is not uploaded: {without_secrets(url)} may hold one that bertsmith did not write.")
            continue
        # Object stores, the asynchronous ones, have no folders: there makedirs would create a mistyped bucket.
        if not remote.async_impl:
            remote.makedirs(path.rpartition("/")[0] or "/", exist_ok=True)
        remote.put_file(str(folder / name), path + mark + query)  # put would expand glob characters
        sent += 1
    return sent


def _may_replace_card(remote: Any, path: str, ours: Path) -> bool:
    try:
        content = remote.cat_file(path)
    except FileNotFoundError:
        return True
    except Exception:  # a place that can only be written to; each backend has exceptions of its own
        return False
    return is_sealed(content) or content == ours.read_bytes()


def _s3_settings() -> dict[str, Any]:
    """s3fs tries five times, and botocore five times within each: over six minutes on an endpoint that is silent."""
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"config_kwargs": {"retries": {"total_max_attempts": 2}} | configured}
