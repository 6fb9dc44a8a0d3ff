"""Keeping a run to the commits of the Hub models that it began with. A name alone may lead to other weights later."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from bertsmith.distributed.environment import launch_id
from bertsmith.distributed.world import ALONE, World
from bertsmith.errors import InputError
from bertsmith.inference.files import read_json
from bertsmith.inference.hub import used_commits
from bertsmith.options import OutOptions
from bertsmith.runs.folder import RunFolder
from bertsmith.runs.record import RUN_FILE, differences, stored_options
from bertsmith.training.checkpoints import ANY_SERIES, saved_checkpoints


def commits_to_resume(verb: str, options: OutOptions, world: World = ALONE) -> dict[str, str]:
    """Return the commits of the unfinished run in --out that this command would resume, if there is one."""
    return world.run_on_first(lambda: {"commits": _read_commits(verb, options)})["commits"]


def _read_commits(verb: str, options: OutOptions) -> dict[str, str]:
    out, command = Path(options.out), {"verb": verb, "options": stored_options(options), "fingerprints": {}}
    # A run that is to replace a model works in a hidden folder.
    for file in (*out.glob(f".*/{RUN_FILE}"), out / RUN_FILE):
        with suppress(InputError, KeyError, TypeError):  # no bertsmith run, or none from the Hub
            record = read_json(file)
            commits = record["resolved"]["hub_commits"]
            restarted = launch_id() is not None and launch_id() == record.get("launch")
            continues = (restarted or not options.overwrite) and not differences(record, command, type(options))
            if continues and saved_checkpoints(file.parent, ANY_SERIES):
                return commits
    return {}


def record_commits(run: RunFolder[Any]) -> None:
    """Note the commits in use for run.json. Refuse hosts whose caches gave different ones."""
    commits = used_commits()
    first = run.world.broadcast({"commits": commits})["commits"]
    with run.world.share_errors():
        for name, commit in commits.items():
            if first.get(name, commit) != commit:
                raise InputError(
                    f"{name} is at commit {commit} here, and at {first[name]} in process 0. "
                    "Let every host reach the Hugging Face Hub, or give each a copy of one folder."
                )
    if commits:
        run.note(hub_commits=commits)
