"""--out: what may be written there, and whether this run is new, resumes or is already done."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from pydantic import TypeAdapter

from bertsmith.commands.run_lock import locked
from bertsmith.commands.run_record import COLLECTIVE_OPTIONS, FREE_OPTIONS, RUN_FILE, Record, differences, new_record
from bertsmith.commands.upload import check_destination, upload
from bertsmith.compression.recipe_file import RECIPE_FILE
from bertsmith.distributed.environment import launch_id
from bertsmith.distributed.messages import State
from bertsmith.distributed.world import ALONE, World
from bertsmith.errors import InputError
from bertsmith.model.folder import MODEL_FILES
from bertsmith.options import INPUT_OPTIONS, OutOptions, listed
from bertsmith.report.card import CARD_FILE, is_untouched
from bertsmith.runtime.files import atomic, lies_in, read_json, remove_partials, scratch_for, sync, write_json
from bertsmith.runtime.hub import HEADS_FILE, ONNX_FILE
from bertsmith.training.checkpoints import ANY_SERIES, CHECKPOINTS, SEARCH, remove_checkpoints, saved_checkpoints
from bertsmith.training.metrics_log import METRICS_FILE

log = logging.getLogger(__name__)

Result = TypeVar("Result")

REPORT_FILE = "report.html"
TIMINGS_FILE = "timings.json"
# They tell people of a model, which is whole without them. A file of the user's under such a name simply stays.
DOCUMENTS = (CARD_FILE, REPORT_FILE)
OUR_FILES = {*MODEL_FILES, *DOCUMENTS, HEADS_FILE, ONNX_FILE, METRICS_FILE, RECIPE_FILE, TIMINGS_FILE}
CONFIG_FILE = "config.json"  # nothing opens a folder without it, so it is the first to go and the last to come
NEW_MODEL = "new-model"


class RunFolder(Generic[Result]):
    """Entering takes the lock and checks. An earlier run's files are not touched before `start`.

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
        self.path, self.world = Path(options.out), world
        self.earlier_result: Result | None = None
        self._options, self._results = options, TypeAdapter(kind)
        self._record = new_record(verb, options, fingerprints, files)
        self._documents = [name for name in DOCUMENTS if name in files and CONFIG_FILE in files]
        self._started = self._resumes = False
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        self._check_processes_agree()
        with ExitStack() as on_failure:
            on_failure.push(self._lock)
            if stored := self.world.from_first(self._open, patient=True):
                self.earlier_result = self._results.validate_python(stored)
            on_failure.pop_all()
        return self

    def _open(self) -> State | None:
        """The result, if this run has one already."""
        self._check_inputs_are_outside()
        if self._options.upload is not None:
            check_destination(self._options.upload, self.path)
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file. Give a new or empty folder.")
        writable = self._lock.enter_context(locked(self.path))
        self._earlier = self._read_earlier()
        finished = self._earlier and self._holds_work() and self._take_up_earlier()
        if not writable and not finished:
            raise InputError(f"--out {self.path} cannot be written. Choose another folder.")
        if not finished:
            return None
        log.info(f"{self.path} already holds this run. To run it again, add --overwrite.")
        if writable:  # it may have been killed just after it wrote its result
            self._remove_partials()
            remove_checkpoints(self.path)
        self._upload(self._earlier_files)
        return self._earlier["result"]

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._lock:
            if not (self._started and saved_checkpoints(self.path, ANY_SERIES)):
                return
            if isinstance(error, InputError):
                error.add_note(f"To start again in {self.path}, add --overwrite.")
            elif error:
                steps, proviso = saved_checkpoints(self.path), " without --overwrite" * self._options.overwrite
                saved = "The work so far" if saved_checkpoints(self.path, SEARCH) else f"Step {max(steps):,}"
                error.add_note(f"{saved} is saved. To resume, run the same command again{proviso}.")

    def start(self) -> None:
        self.world.from_first(self._start)

    def _start(self) -> None:
        self._remove_partials()
        if REPORT_FILE not in self._earlier.get("files", ()) and (self.path / REPORT_FILE).exists():
            self._disown(REPORT_FILE)
        if not self._resumes:
            remove_checkpoints(self.path)  # before run.json changes, or they could pass for the new run's
            ours = OUR_FILES.intersection(self._earlier.get("files", ()))  # run.json cannot point anywhere else
            for name in sorted(ours, key=lambda name: name != CONFIG_FILE):
                self._remove(name)
        self._record["launch"] = launch_id()
        write_json(self.path / RUN_FILE, self._record)
        self._started = True

    def note(self, **resolved: Any) -> None:
        """Records choices that were left to bertsmith."""
        self._record["resolved"] = self._record.get("resolved", {}) | resolved

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        """Yields a folder to write a model to. --out then holds the old model, the new one or none, never a mix."""
        with scratch_for(self.path / NEW_MODEL) as folder:
            yield folder
            for name in (CONFIG_FILE, ONNX_FILE, *filter(self._record["files"].__contains__, DOCUMENTS)):
                self._remove(name)
            for file in sorted(folder.iterdir(), key=lambda file: file.name == CONFIG_FILE):
                sync(self.path)  # a power cut must not undo the order
                file.replace(self.path / file.name)
            sync(self.path)

    def document(self, name: str, compose: Callable[[], str]) -> None:
        """Writes one of DOCUMENTS, after `new_model`. Whatever goes wrong here, the run goes on to its end."""
        path = self.path / name
        if path.exists() or path.is_symlink():  # `new_model` has removed ours
            self._disown(name)
        if name not in self._record["files"]:
            return
        try:
            with atomic(path) as file:
                file.write_text(compose(), encoding="utf-8", newline="")
        except Exception as error:
            log.warning(f"{name} could not be written ({type(error).__name__}: {error}). The model is whole.")

    def _disown(self, name: str) -> None:
        if name in self._record["files"]:
            log.warning(f"{self.path / name} is yours, so it stays as it is and this run writes none.")
            self._record["files"].remove(name)

    def _remove(self, name: str) -> None:
        if name != CARD_FILE or is_untouched(self.path / name):
            (self.path / name).unlink(missing_ok=True)

    def finish(self, write: Callable[[], Any]) -> Result:
        """Only the first process calls `write`, which leaves the run's files in the folder and returns its result."""

        def conclude() -> State:
            result = asdict(write())
            self._record["files"] = self._without_absent_documents(self._record["files"])
            write_json(self.path / RUN_FILE, self._record | {"result": result})
            remove_checkpoints(self.path)
            self._upload(self._record["files"])
            return result

        return self._results.validate_python(self.world.from_first(conclude, patient=True))

    def _upload(self, files: Sequence[str]) -> None:
        if self._options.upload:  # run.json last: where it is, the rest is too
            try:
                upload(self.path, [*files, RUN_FILE], self._options.upload)
            except OSError as error:
                if self._options.overwrite:
                    error.add_note("Leave out --overwrite then.")
                raise

    def _holds_work(self) -> bool:
        """A run that failed before it had a result, a model or a checkpoint leaves nothing to protect."""
        kept = [self.path / name for name in ("model.safetensors", TIMINGS_FILE)]
        return any(map(Path.exists, kept)) or bool(saved_checkpoints(self.path, ANY_SERIES))

    def _take_up_earlier(self) -> bool:
        """Whether it is finished. After a restart by torchrun, --overwrite must not remove this very run."""
        found = differences(self._earlier, self._record, type(self._options))
        restarted = launch_id() is not None and launch_id() == self._earlier.get("launch")
        if self._options.overwrite and (found or not restarted):
            return False
        if found:
            raise InputError(
                f"--out {self.path} holds another run: {'; '.join(found)}. "
                "Choose another folder, or add --overwrite to replace it."
            )
        self._resumes = bool(saved_checkpoints(self.path, ANY_SERIES))
        return "result" in self._earlier and all((self.path / name).exists() for name in self._earlier_files)

    @property
    def _earlier_files(self) -> list[str]:
        """An earlier release may have written fewer."""
        return self._without_absent_documents(
            [name for name in self._record["files"] if name in self._earlier["files"]]
        )

    def _without_absent_documents(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._documents or (self.path / name).exists()]

    def _check_processes_agree(self) -> None:
        first = self.world.broadcast(self._record)
        with self.world.together():
            if found := differences(first, self._record, type(self._options), FREE_OPTIONS - COLLECTIVE_OPTIONS):
                raise InputError(f"Beside process 0, {'; '.join(found)}. Give every host the same command and files.")

    def _remove_partials(self) -> None:
        for name in (*OUR_FILES, RUN_FILE, NEW_MODEL):
            remove_partials(self.path, name)

    def _check_inputs_are_outside(self) -> None:
        values = self._record["options"]
        for location in (each for name in INPUT_OPTIONS if values.get(name) for each in listed(values[name])):
            if Path(location).exists() and lies_in(location, self.path):
                raise InputError(f"--out {self.path} holds the input {location}. Choose another folder.")

    def _read_earlier(self) -> Record:
        present = {file.name for file in self.path.glob("*") if not file.name.startswith(".")}
        earlier = {}
        with suppress(InputError):  # a run.json that is missing or unreadable is not ours
            stored = read_json(self.path / RUN_FILE)
            earlier = stored if stored.keys() >= self._record.keys() and "bertsmith" in stored["versions"] else {}
        # Files that users put beside an earlier run may stay, unless they have a name that bertsmith needs.
        needed = {*MODEL_FILES, ONNX_FILE, METRICS_FILE, *self._record["files"]}.difference(self._documents)
        needed |= set() if (self.path / CHECKPOINTS).is_dir() else {CHECKPOINTS}
        foreign = (present & needed) - set(earlier["files"]) if earlier else present
        if foreign:
            names = ", ".join(sorted(foreign)[:3]) + (", ..." if len(foreign) > 3 else "")
            raise InputError(
                f"--out {self.path} holds files that bertsmith did not write ({names}). Give a new or empty folder."
            )
        return earlier
