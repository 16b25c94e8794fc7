"""Running a job over every shard: on threads here, or on a Dask cluster."""

import io
import json
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tdmjax.cohort.cohort import Cohort
from tdmjax.engine.kernels import find_devices
from tdmjax.errors import InputError
from tdmjax.evaluation.tallies import Tally
from tdmjax.studies.folder import ResultFolder, write_atomically
from tdmjax.studies.jobs import Job
from tdmjax.studies.settings import ShardOptions
from tdmjax.studies.survey import Survey
from tdmjax.studies.tables import to_parquet

Progress = Callable[[str, int, int | None], None]
"""Called with the name of a stage, the shards done in it, and how many there are if known."""

# Each shard in progress holds a few hundred megabytes.
_MOST_THREADS = 16


class Finished(NamedTuple):
    """Shards that are done. Each table is a list of Parquet files, on disk or in memory."""

    parts: dict[str, list[Any]]
    tally: Tally
    counts: Counter[str]


def run_shards(
    job: Job,
    survey: Survey,
    options: ShardOptions,
    device: str,
    folder: ResultFolder | None,
    progress: Progress,
) -> Finished:
    """Shards are added up in their own order, so the number of workers changes nothing."""
    parts: dict[str, list[Any]] = defaultdict(list)
    tally, counts = Tally(), Counter[str]()
    progress("Forecasting", 0, survey.n_shards)
    for done, shard in enumerate(_in_order(job, survey, options, device, folder), 1):
        for name, files in shard.parts.items():
            parts[name] += files
        tally += shard.tally
        counts.update(shard.counts)
        progress("Forecasting", done, survey.n_shards)
    return Finished(dict(parts), tally, counts)


def _in_order(
    job: Job, survey: Survey, options: ShardOptions, device: str, folder: ResultFolder | None
) -> Iterator[Finished]:
    keeps = folder is not None and survey.n_shards > 1

    def collect(index: int, future: Future | None) -> Finished:
        if folder is None or not keeps:
            return future.result()  # type: ignore[union-attr]
        stem = folder.shards / f"{index:05}"
        return _load(stem) if future is None else _save(stem, future.result())

    with _executor(options) as (executor, width):
        pending: deque[tuple[int, Future | None]] = deque()
        for index, cohort in enumerate(survey.shards()):
            done = folder is not None and (folder.shards / f"{index:05}.json").exists()
            future = None if done else executor.submit(_compute, job, cohort, device, index)
            pending.append((index, future))
            if len(pending) > width:
                yield collect(*pending.popleft())
        while pending:
            yield collect(*pending.popleft())


def _compute(job: Job, cohort: Cohort, device: str, index: int) -> Finished:
    devices = find_devices(device)
    tables, tally, counts = job(cohort, devices[index % len(devices)])
    return Finished({name: [to_parquet(table)] for name, table in tables.items()}, tally, counts)


@contextmanager
def _executor(options: ShardOptions) -> Iterator[tuple[Executor, int]]:
    """Something to submit shards to, and how many it works on at once."""
    if options.scheduler is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        width = options.workers or min(cores or 1, _MOST_THREADS)
        pool = ThreadPoolExecutor(width)
        try:
            yield pool, width
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        with _client(options.scheduler) as client:
            width = options.workers or max(sum(client.nthreads().values()), 1)
            with _cluster_failures():
                yield client.get_executor(pure=False), width


@contextmanager
def _cluster_failures() -> Iterator[None]:
    from distributed import KilledWorker

    try:
        yield
    except (KilledWorker, CancelledError) as error:
        raise InputError(
            "scheduler: the cluster lost a shard for good. Finished shards are kept. Check that "
            "it is running and that its workers have memory, then run the same command again."
        ) from error


def _client(address: str) -> Any:
    try:
        from distributed import Client, Security

        # Dask finds this out only halfway through connecting, and then takes a minute to close.
        encrypts = Security().get_connection_args("client")["ssl_context"] is not None
        if address.startswith("tls://") and not encrypts:
            raise ValueError("a tls:// address needs Dask's TLS settings for the client")
        return Client(address, set_as_default=False)
    except ImportError:
        raise InputError('scheduler: Dask is not installed. Install the "cluster" extra.') from None
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"scheduler: {error}. Check the address, any certificates, and that it is running."
        ) from None


def _save(stem: Path, shard: Finished) -> Finished:
    """The JSON file comes last, and marks the shard as finished."""
    paths = {name: [stem.with_suffix(f".{name}.parquet")] for name in shard.parts}
    for name, (content,) in shard.parts.items():
        write_atomically(paths[name][0], content)
    shard.tally.save(archive := io.BytesIO())
    write_atomically(stem.with_suffix(".npz"), archive.getbuffer())
    record = {"tables": list(paths), "counts": shard.counts}
    write_atomically(stem.with_suffix(".json"), json.dumps(record).encode())
    return shard._replace(parts=paths)


def _load(stem: Path) -> Finished:
    record = json.loads(stem.with_suffix(".json").read_bytes())
    paths = {name: [stem.with_suffix(f".{name}.parquet")] for name in record["tables"]}
    return Finished(paths, Tally.load(stem.with_suffix(".npz")), Counter(record["counts"]))
