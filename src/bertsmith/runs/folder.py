"""Manage --out: what may be written there, and whether this run is new, resumes or is already done."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, NoReturn, Self, TypeVar

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from bertsmith import __version__
from bertsmith.distributed.environment import launch_id
from bertsmith.distributed.world import ALONE, State, World
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.inference.files import (
    PARTIAL,
    atomic,
    explain_full_disk,
    lies_in,
    read_json,
    remove_partials,
    scratch_for,
    write_json,
)
from bertsmith.inference.hub import (
    EMBEDDER_FILES,
    HEADS_FILE,
    ONNX_FILE,
    RECIPE_FILE,
    STUDENT_FILE,
    embedder_files,
    is_embedder_file,
)
from bertsmith.inference.manifest import record_graph
from bertsmith.model.io.folder import MODEL_FILES
from bertsmith.options import INPUT_OPTIONS, OutOptions
from bertsmith.report.card import CARD_FILE, is_untouched
from bertsmith.runs.lock import locked
from bertsmith.runs.record import (
    COLLECTIVE_OPTIONS,
    FREE_OPTIONS,
    RUN_FILE,
    Record,
    differences,
    new_record,
    read_record,
    with_paths,
    without_paths,
)
from bertsmith.runs.swap import CONFIG_FILE, complete_swap, swap_in
from bertsmith.runs.upload import check_destination, upload
from bertsmith.training.checkpoints import ANY_SERIES, CHECKPOINTS, PLANS, remove_checkpoints, saved_checkpoints
from bertsmith.training.metrics_log import METRICS_FILE

log = logging.getLogger(__name__)

Result = TypeVar("Result")

REPORT_FILE = "report.html"
TIMINGS_FILE = "timings.json"
# A model works without these, so a user's own file under such a name stays, and the run writes none.
DOCUMENTS = (CARD_FILE, REPORT_FILE)
OUR_FILES = {*MODEL_FILES, *DOCUMENTS, HEADS_FILE, STUDENT_FILE, ONNX_FILE, METRICS_FILE, RECIPE_FILE, TIMINGS_FILE}
NEW_MODEL = "new-model"
NEW_RUN = ".new-run"  # in --out: where a run works while --out holds the model that it is to replace


class RunFolder(Generic[Result]):
    """A run's output folder, as a context manager that locks it and checks what it holds.

    An earlier run's model is not touched before `finish`.
    From `start` on, the run writes to `path`. That is --out, or NEW_RUN in it if --out holds an earlier model.
    Of several processes only the first touches the folder, and tells the others what it finds.
    """

    def __init__(
        self,
        verb: str,
        options: OutOptions,
        fingerprints: Mapping[str, Any],
        kind: type[Result],
        files: Sequence[str],
        world: World = ALONE,
    ) -> None:
        self.path = self._out = Path(options.out)
        self.verb, self.world = verb, world
        self.earlier_result: Result | None = None
        self.started_by = __version__  # the version that began the run, which may be older on a resume
        self._options, self._results = options, TypeAdapter(kind)
        self._record = new_record(verb, options, fingerprints, files)
        self._documents = [name for name in DOCUMENTS if name in files and CONFIG_FILE in files]
        self._started = self._resumes = self._replaces = False
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        self._check_processes_agree()
        with ExitStack() as on_failure:
            on_failure.push(self._lock)
            if stored := self.world.run_on_first(self._open, no_timeout=True):
                self.earlier_result = self._results.validate_python(with_paths(stored, self._options))
            self.started_by = self.world.broadcast({"release": self.started_by})["release"]
            on_failure.pop_all()
        return self

    def _open(self) -> State | None:
        """Lock and check the folder. Return the stored result if this run has already finished."""
        out = self._out
        self._check_inputs_are_outside()
        if self._options.upload is not None:
            check_destination(self._options.upload, out)
        if out.exists() and not out.is_dir():
            raise InputError(f"--out {out} is a file. Give a new or empty folder.")
        if writable := self._lock.enter_context(locked(out)):
            complete_swap(out)
            complete_swap(out / NEW_RUN)
        self._earlier = self._read_earlier()
        finished = self._resolve_earlier_run()
        if not writable and not finished:
            raise InputError(f"--out {out} cannot be written. Choose another folder.")
        if not finished:
            return None
        log.info(f"{out} already holds this run. To run it again, add --overwrite.")
        if writable:  # it may have been killed just after it wrote its result
            _remove_partials(out)
            remove_checkpoints(out)
            if (record := without_paths(self._earlier)) != self._earlier:  # 0.1.0 stored local paths
                write_json(out / RUN_FILE, record)
        self._upload(self._earlier_files)
        return self._earlier["result"]

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Release the lock. After a failure, add a note on how to resume."""
        with self._lock:
            if not (self._started and error):
                return
            if not saved_checkpoints(self.path, ANY_SERIES):
                if self._replaces:  # there is nothing to resume
                    self._remove_new_run()
            elif isinstance(error, InputError):
                error.add_note(f"To start again in {self._out}, add --overwrite.")
            else:
                steps, hint = saved_checkpoints(self.path), " without --overwrite" * self._options.overwrite
                saved = (
                    f"Step {max(steps):,}" if steps and not saved_checkpoints(self.path, PLANS) else "The work so far"
                )
                error.add_note(f"{saved} is saved. To resume, run the same command again{hint}.")

    def start(self) -> None:
        """Choose `path`, clear it unless the run resumes, and write run.json."""
        self.world.run_on_first(self._start)

    def _start(self) -> None:
        _remove_partials(self._out)
        if REPORT_FILE not in self._earlier.get("files", ()) and (self._out / REPORT_FILE).exists():
            self._keep_users_file(REPORT_FILE)
        if not self._resumes:
            self._remove_new_run()
            self._replaces = _holds_model(self._out)
        if self._replaces:
            self.path = self._out / NEW_RUN
            log.info(f"{self._out} keeps what it holds until this run is whole. Until then, the run is in {self.path}.")
            with explain_full_disk(self.path):
                self.path.mkdir(exist_ok=True)
            _remove_partials(self.path)
        elif not self._resumes:
            remove_checkpoints(self._out)  # before run.json changes, or they could pass for the new run's
            for name in _removable_files(self._out, self._earlier.get("files", ())):
                (self._out / name).unlink(missing_ok=True)
        self._record |= {"launch": launch_id(), "started_by": self.started_by}
        self._started = True
        write_json(self.path / RUN_FILE, without_paths(self._record))

    def _remove_new_run(self) -> None:
        if (folder := self._out / NEW_RUN).exists():
            (folder / RUN_FILE).unlink(missing_ok=True)  # first, so that what a kill leaves is not resumed
            shutil.rmtree(folder)

    def note(self, **resolved: Any) -> None:
        """Record in run.json the choices that were left to bertsmith."""
        self._record["resolved"] = self._record.get("resolved", {}) | resolved

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        """Yield a folder to write a model to, which then takes the place of any in `path`."""
        with scratch_for(self.path / NEW_MODEL) as scratch:
            with explain_full_disk(folder := scratch / f"files{PARTIAL}"):
                folder.mkdir()
            yield folder
            record_graph(folder, folder / ONNX_FILE)
            if unlisted := [name for name in embedder_files(folder) if name not in self._record["files"]]:
                self._record["files"] += unlisted  # an embedder's files depend on its modules
                write_json(self.path / RUN_FILE, without_paths(self._record))
            documents = set(DOCUMENTS).intersection(self._record["files"])
            swap_in(folder, self.path, _removable_files(self.path, [ONNX_FILE, STUDENT_FILE, *documents]))

    def document(self, name: str, compose: Callable[[], str]) -> None:
        """Write one of DOCUMENTS, after `new_model`. A failure is only a warning, so that the run still ends."""
        path = self.path / name
        if path.exists() or path.is_symlink():  # it is the user's, since `new_model` has removed bertsmith's
            self._keep_users_file(name)
        if name not in self._record["files"]:
            return
        try:
            with atomic(path) as file:
                file.write_text(compose(), encoding="utf-8", newline="")
        except Exception as error:
            log.warning(f"{name} could not be written ({type(error).__name__}: {error}). The model is whole.")

    def _keep_users_file(self, name: str) -> None:
        if name in self._record["files"]:
            log.warning(f"{self._out / name} is yours, so it stays as it is and this run writes none.")
            self._record["files"].remove(name)

    def finish(self, written: Any) -> Result:
        """Record the first process's result, put the run's files in place, and give that result to all processes."""

        def finalize() -> State:
            result = asdict(written)
            files = self._without_absent_documents(self._record["files"])
            self._record["files"] = [name for name in files if name != STUDENT_FILE or (self.path / name).exists()]
            if self._replaces:
                self._replace_earlier(result)
            else:
                write_json(self._out / RUN_FILE, without_paths(self._record | {"result": result}))
                remove_checkpoints(self._out)
            self._upload(self._record["files"])
            return result

        return self._results.validate_python(self.world.run_on_first(finalize, no_timeout=True))

    def _replace_earlier(self, result: State) -> None:
        """Swap the finished files of NEW_RUN for those of the earlier run."""
        obsolete = _removable_files(self._out, self._earlier.get("files", ()))
        for name in self._documents:
            if os.path.lexists(self._out / name) and name not in obsolete:
                self._keep_users_file(name)
                (self.path / name).unlink(missing_ok=True)
        write_json(self.path / RUN_FILE, without_paths(self._record | {"result": result}))
        remove_checkpoints(self._out)  # before run.json changes, or they could pass for the new run's
        swap_in(self.path, self._out, obsolete)
        self.path = self._out

    def _upload(self, files: Sequence[str]) -> None:
        if self._options.upload:  # run.json last: where it is, the rest is too
            try:
                upload(self._out, [*files, RUN_FILE], self._options.upload, {*OUR_FILES, *EMBEDDER_FILES})
            except OSError as error:
                if self._options.overwrite:
                    error.add_note("Leave out --overwrite then.")
                raise

    def _resolve_earlier_run(self) -> bool:
        """Decide whether to resume, and return whether this run is finished. Refuse to lose another run's work."""
        out, new_run = self._out, read_record(self._out / NEW_RUN)
        if new_run and self._continues(new_run):  # it was started with --overwrite
            self._resumes = self._replaces = True
            return False
        # A run that failed before it had a model or a checkpoint leaves nothing to protect.
        if self._earlier and (_holds_model(out) or saved_checkpoints(out, ANY_SERIES)):
            if self._continues(self._earlier):
                self._resumes = bool(saved_checkpoints(out, ANY_SERIES))
                if self._resumes:
                    self.started_by = self._earlier.get("started_by", self._earlier["versions"]["bertsmith"])
                if "result" in self._earlier and self._earlier_is_intact():
                    return True
            elif not self._options.overwrite:
                self._refuse(self._earlier, new_run)
        if new_run and saved_checkpoints(out / NEW_RUN, ANY_SERIES) and not (self._resumes or self._options.overwrite):
            self._refuse(new_run, {})
        return False

    def _continues(self, other: Record) -> bool:
        """Tell whether this run continues the recorded one."""
        # After a restart by torchrun, --overwrite must not remove this very run.
        restarted = launch_id() is not None and launch_id() == other.get("launch")
        return (restarted or not self._options.overwrite) and not self._differences(other)

    def _differences(self, other: Record) -> str:
        return "; ".join(differences(other, self._record, type(self._options)))

    def _refuse(self, earlier: Record, new_run: Record) -> NoReturn:
        also = f" It also holds an unfinished one: {self._differences(new_run)}." if new_run else ""
        raise InputError(
            f"--out {self._out} holds another run: {self._differences(earlier)}.{also} "
            "Choose another folder, or add --overwrite to replace it."
        )

    def _earlier_is_intact(self) -> bool:
        if damaged := [name for name in self._earlier_files if not _is_intact(self._out / name)]:
            log.warning(f"{self._out} holds this run without a whole {' or '.join(damaged)}, so it is run again.")
        return not damaged

    @property
    def _earlier_files(self) -> list[str]:
        """This run's files that the earlier record lists too. An earlier release may have written fewer."""
        names = [*self._record["files"], *filter(is_embedder_file, self._earlier["files"])]
        return self._without_absent_documents([name for name in names if name in self._earlier["files"]])

    def _without_absent_documents(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._documents or (self.path / name).exists()]

    def _check_processes_agree(self) -> None:
        first = self.world.broadcast(self._record)
        with self.world.share_errors():
            if different := differences(first, self._record, type(self._options), FREE_OPTIONS - COLLECTIVE_OPTIONS):
                raise InputError(
                    f"Beside process 0, {'; '.join(different)}. Give every host the same command and files."
                )

    def _check_inputs_are_outside(self) -> None:
        values = self._record["options"]
        for location in (each for name in INPUT_OPTIONS if values.get(name) for each in as_list(values[name])):
            if Path(location).exists() and lies_in(location, self._out):
                raise InputError(f"--out {self._out} holds the input {location}. Choose another folder.")

    def _read_earlier(self) -> Record:
        """Read the earlier run's record, and refuse a folder in which a user's files would be overwritten."""
        present = {file.name for file in self._out.glob("*") if not file.name.startswith(".")}
        earlier = read_record(self._out)
        # Files that users put beside an earlier run may stay, unless they have a name that bertsmith needs.
        needed = {*MODEL_FILES, ONNX_FILE, METRICS_FILE, *self._record["files"]}.difference(self._documents)
        needed |= set() if (self._out / CHECKPOINTS).is_dir() else {CHECKPOINTS}
        foreign = (present & needed) - set(earlier["files"]) if earlier else present
        if foreign:
            names = ", ".join(sorted(foreign)[:3]) + (", ..." if len(foreign) > 3 else "")
            raise InputError(
                f"--out {self._out} holds files that bertsmith did not write ({names}). Give a new or empty folder."
            )
        return earlier


def _holds_model(folder: Path) -> bool:
    """Tell whether a folder has a profile's timings or any file of a model: a server needs no model.safetensors."""
    return any((folder / name).exists() for name in (*MODEL_FILES, HEADS_FILE, ONNX_FILE, TIMINGS_FILE))


def _removable_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Return those of `names` that a run may remove, so that an edited run.json cannot delete any other file."""
    ours = {name for name in names if name in OUR_FILES or is_embedder_file(name)}
    return [name for name in ours if name != CARD_FILE or is_untouched(folder / name)]


def _remove_partials(folder: Path) -> None:
    for name in (*OUR_FILES, RUN_FILE, NEW_MODEL):
        remove_partials(folder, name)


def _is_intact(path: Path) -> bool:
    """Tell whether a file parses. With a checksum, a file that the user has edited would be written again."""
    try:
        if path.suffix == ".onnx":
            return bool(onnx.load(path, load_external_data=False).opset_import)  # which comes after the graph
        if path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix == ".json":
            read_json(path)
    except (FileNotFoundError, DecodeError, SafetensorError, InputError):
        return False
    return path.exists()
