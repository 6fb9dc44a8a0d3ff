"""--upload: a copy of a finished run, at any URL that fsspec can write to."""

import json
import logging
import os
import re
import shutil
from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.core import split_protocol
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import get_protocol

from bertsmith.data.formats.table import format_count
from bertsmith.errors import InputError
from bertsmith.inference.files import PARTIAL, lies_in, remove_partials, scratch_for, sync
from bertsmith.inference.hub import HEADS_FILE, ONNX_FILE
from bertsmith.inference.manifest import MANIFEST
from bertsmith.redaction import LOGIN, cause_without_secrets, without_secrets
from bertsmith.report.card import CARD_FILE, is_sealed
from bertsmith.runs.lock import locked
from bertsmith.runs.record import RUN_FILE, validate_record
from bertsmith.runs.swap import CONFIG_FILE, complete_swap, sort_files, swap_in, with_parent

log = logging.getLogger(__name__)

S3 = ("s3", "s3a")


def check_destination(url: str, out: Path) -> None:
    """Refuse a URL that cannot work. Only classes are looked at, since making a file system may already connect."""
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


def upload(folder: Path, names: Sequence[str], url: str, run_files: Set[str] = frozenset()) -> None:
    """Copy the files to `url`, in place of any earlier run. `run_files` has every name that a run can write."""
    try:
        sent = _send(folder, names, _Destination(url), run_files)
    except Exception as error:  # each backend has exceptions of its own
        cause = cause_without_secrets(str(error), url) or type(error).__name__
        raise OSError(
            f"The upload to {without_secrets(url)} failed: {cause}. The result in {folder} is whole. "
            "Running the same command again retries only the upload."
        ) from None  # a traceback would show the cause with its secrets
    log.info(f"Uploaded {format_count(sent, 'file')} to {without_secrets(url)}")


def _file_system_class(protocol: str, option: str) -> Any:
    try:
        return fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InputError(f"{option} has an unknown protocol. Use s3://, file:// or another of fsspec's.") from None
    except ImportError as error:
        remedy = "pip install s3fs" if protocol in S3 else error
        raise InputError(f"{option} needs a package that is not installed: {remedy}") from None


class _Destination:
    def __init__(self, url: str) -> None:
        protocol, self.shown = get_protocol(url), without_secrets(url)
        settings = _s3_settings() if protocol in S3 else {}
        self.remote, root = fsspec.url_to_fs(url, skip_instance_cache=True, **settings)
        self.can_remove = protocol not in ("http", "https")
        self.root, mark, query = (root, "", "") if self.can_remove else root.partition("?")
        self._query = mark + query

    def path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}{self._query}"

    def exists(self, name: str) -> bool:
        try:
            return bool(self.remote.exists(self.path(name)))
        except PermissionError:  # a place that can only be written to
            return False

    def listed_files(self, name: str) -> list[str]:
        """Return the files that a run.json at the destination lists."""
        with suppress(FileNotFoundError, ValueError):
            return list(validate_record(json.loads(self.remote.cat_file(self.path(name)))).get("files", ()))
        return []

    def may_replace_card(self, card: Path) -> bool:
        """Tell whether the destination has no model card, or one that bertsmith wrote."""
        try:
            content = self.remote.cat_file(self.path(CARD_FILE))
        except FileNotFoundError:
            return True
        except Exception:  # a place that can only be written to; each backend has exceptions of its own
            return False
        return is_sealed(content) or (card.exists() and content == card.read_bytes())

    def put(self, file: Path, name: str) -> None:
        # Object stores, the asynchronous ones, have no folders: there makedirs would create a mistyped bucket.
        if not self.remote.async_impl:
            self.remote.makedirs(self.path(name).rpartition("/")[0] or "/", exist_ok=True)
        self.remote.put_file(str(file), self.path(name))  # put would expand glob characters

    def move(self, old: str, new: str) -> None:
        if self.remote.async_impl:  # there mv would expand glob characters
            self.remote.cp_file(self.path(old), self.path(new))
            self.remote.rm_file(self.path(old))
        else:
            self.remote.mv(self.path(old), self.path(new))


def _send(folder: Path, names: Sequence[str], destination: _Destination, run_files: Set[str]) -> int:
    """Upload the files, and return their number. A local folder is locked, and changes at one instant."""
    if not isinstance(destination.remote, LocalFileSystem):
        names, existing = _plan(folder, names, destination, run_files)
        _send_remotely(folder, names, destination, existing)
        return len(names)
    with locked(local := Path(destination.root), "--upload"):
        complete_swap(local)
        remove_partials(local, "upload")
        names, existing = _plan(folder, names, destination, run_files)
        with scratch_for(local / "upload") as scratch:
            (copy := scratch / f"files{PARTIAL}").mkdir()
            for name in names:
                sync(shutil.copyfile(folder / name, with_parent(copy / name)))
            swap_in(copy, local, existing)
    return len(names)


def _plan(
    folder: Path, names: Sequence[str], destination: _Destination, run_files: Set[str]
) -> tuple[list[str], set[str]]:
    """Return the files to send, and those of the earlier model there. Refuse to replace anyone else's."""
    is_model = CONFIG_FILE in names
    existing = set(filter(destination.exists, {*run_files, *names})) if is_model else set()
    if (CARD_FILE in names or CARD_FILE in existing) and not destination.may_replace_card(folder / CARD_FILE):
        log.warning(f"{CARD_FILE} is not uploaded: {destination.shown} may hold one that bertsmith did not write.")
        names, existing = [name for name in names if name != CARD_FILE], existing - {CARD_FILE}
    if RUN_FILE in existing:  # the second is that of an upload which was cut short
        earlier = {*destination.listed_files(RUN_FILE), *destination.listed_files(_partial(RUN_FILE))}
    else:
        earlier = existing if MANIFEST in existing else set()
    earlier |= {CARD_FILE, RUN_FILE} if earlier else {CARD_FILE}
    if foreign := sorted((existing - earlier) & {*names, ONNX_FILE, HEADS_FILE}):
        raise FileExistsError(
            f"it holds {', '.join(foreign)}, of no run that bertsmith uploaded. Move that away, or choose another place"
        )
    # The manifest goes first, so that a second attempt knows what the first has left.
    return sort_files(sorted(names, key=lambda name: name != MANIFEST)), existing & earlier


def _send_remotely(folder: Path, names: Sequence[str], destination: _Destination, existing: Set[str]) -> None:
    """Upload under temporary names if an earlier model is there, which stays until all files have arrived.

    While the files are renamed, there is no config.json.
    """
    obsolete = existing - set(names)
    if not (existing and destination.can_remove):
        if stale := sorted(obsolete & {ONNX_FILE, HEADS_FILE}):
            raise FileExistsError(f"it holds another model's {stale[0]}. Remove that, or choose another place")
        for name in names:
            destination.put(folder / name, name)
        return
    for name in names:
        destination.put(folder / name, _partial(name))
    for name in [*existing & {CONFIG_FILE}, *obsolete]:
        destination.remote.rm_file(destination.path(name))
    for name in names:
        destination.move(_partial(name), name)


def _partial(name: str) -> str:
    subfolder, slash, file = name.rpartition("/")
    return f"{subfolder}{slash}.{file}{PARTIAL}"


def _s3_settings() -> dict[str, Any]:
    """Limit the retries. s3fs tries five times, and botocore five within each: six minutes on a silent endpoint."""
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"config_kwargs": {"retries": {"total_max_attempts": 2}} | configured}
