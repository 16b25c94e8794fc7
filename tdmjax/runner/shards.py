"""Running a job over every shard: on threads here, or on a Dask cluster."""

import hashlib
import io
import json
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tdmjax.cohort.cohort import Cohort
from tdmjax.engine.backend import add_seconds, find_devices, seconds_spent
from tdmjax.errors import InputError
from tdmjax.evaluation.tally import Tally
from tdmjax.files import write_atomically
from tdmjax.progress import Progress
from tdmjax.runner.folder import ResultFolder, read_record
from tdmjax.runner.jobs import Job
from tdmjax.runner.survey import Survey
from tdmjax.runner.tables import to_parquet
from tdmjax.settings.groups import ShardOptions

# Each shard in progress holds a few hundred megabytes.
_MOST_THREADS = 16
# Long enough for a worker to start, or to be started again after it dies.
_SECONDS_WITHOUT_WORKERS = 20


class Finished(NamedTuple):
    """Shards that are done. Each table is a list of Parquet files, on disk or in memory."""

    parts: dict[str, list[Any]]
    tally: Tally
    counts: Counter[str]
    seconds: Mapping[str, float] = {}


class _Pool(NamedTuple):
    """Something to submit shards to, how many it works on at once, and how to wait for one."""

    executor: Executor
    width: int
    result: Callable[[Future], Finished] = Future.result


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
        add_seconds(shard.seconds)
        progress("Forecasting", done, survey.n_shards)
    return Finished(dict(parts), tally, counts)


def _in_order(
    job: Job, survey: Survey, options: ShardOptions, device: str, folder: ResultFolder | None
) -> Iterator[Finished]:
    store = folder if survey.n_shards > 1 else None
    with _pool(options) as pool:

        def collect(index: int, shard: Finished | Future) -> Finished:
            if isinstance(shard, Finished):
                return shard
            return _save(store, index, pool.result(shard)) if store else pool.result(shard)

        pending: deque[tuple[int, Finished | Future]] = deque()
        for index, cohort in enumerate(survey.shards()):
            kept = _load(store, index) if store else None
            shard = kept or pool.executor.submit(_compute, job, cohort, device, index)
            pending.append((index, shard))
            if len(pending) > pool.width:
                yield collect(*pending.popleft())
        while pending:
            yield collect(*pending.popleft())


def _compute(job: Job, cohort: Cohort, device: str, index: int) -> Finished:
    devices, before = find_devices(device), seconds_spent()
    tables, tally, counts = job(cohort, devices[index % len(devices)])
    parts = {name: [to_parquet(table)] for name, table in tables.items()}
    return Finished(parts, tally, counts, seconds_spent(since=before))


@contextmanager
def _pool(options: ShardOptions) -> Iterator[_Pool]:
    if options.scheduler is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        width = options.workers or min(cores or 1, _MOST_THREADS)
        threads = ThreadPoolExecutor(width)
        try:
            yield _Pool(threads, width)
        finally:
            threads.shutdown(cancel_futures=True)
    else:
        with _client(options.scheduler) as client:
            width = options.workers or max(sum(client.nthreads().values()), 1)
            with _cluster_failures():
                yield _Pool(client.get_executor(pure=False), width, partial(_from_cluster, client))


def _from_cluster(client: Any, future: Future) -> Finished:
    """A scheduler with no workers would keep a shard waiting for ever."""
    seconds = 0
    while not wait([future], timeout=1).done and not future.cancelled():
        seconds = 0 if client.nthreads() else seconds + 1
        if seconds >= _SECONDS_WITHOUT_WORKERS:
            raise InputError(
                f"scheduler: it has had no workers for {seconds} seconds. Finished shards are "
                "kept. Start one with `dask worker ADDRESS`, then run the same command again."
            )
    return future.result()


@contextmanager
def _cluster_failures() -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    try:
        yield
    except (KilledWorker, CancelledError, CommClosedError) as error:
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


def _save(folder: ResultFolder, index: int, shard: Finished) -> Finished:
    """The JSON file comes last, and marks the shard as finished."""
    stem = folder.shards / f"{index:05}"
    paths = _table_paths(stem, shard.parts)
    for name, (content,) in shard.parts.items():
        write_atomically(paths[name][0], content)
    shard.tally.save(archive := io.BytesIO())
    write_atomically(stem.with_suffix(".npz"), archive.getbuffer())
    record = {"tables": list(paths), "counts": shard.counts}
    contents = [*(content for (content,) in shard.parts.values()), archive.getbuffer()]
    checksum = _checksum(folder.run, index, record, contents)
    write_atomically(stem.with_suffix(".json"), json.dumps(record | {"sha256": checksum}).encode())
    return shard._replace(parts=paths)


def _load(folder: ResultFolder, index: int) -> Finished | None:
    """The shard as this run saved it, or None if any of it is absent, damaged or another run's."""
    stem = folder.shards / f"{index:05}"
    record = read_record(stem.with_suffix(".json"))
    checksum, paths = record.pop("sha256", None), _table_paths(stem, record.get("tables", ()))
    files = [*(path for (path,) in paths.values()), stem.with_suffix(".npz")]
    try:
        if checksum != _checksum(folder.run, index, record, map(Path.read_bytes, files)):
            return None
        return Finished(paths, Tally.load(files[-1]), Counter(record["counts"]))
    except (OSError, ValueError):
        return None


def _table_paths(stem: Path, names: Iterable[str]) -> dict[str, list[Path]]:
    return {name: [stem.with_suffix(f".{name}.parquet")] for name in names}


def _checksum(run: str, index: int, record: dict[str, Any], contents: Iterable[Any]) -> str:
    digest = hashlib.sha256(json.dumps([run, index, record]).encode())
    for content in contents:
        digest.update(content)
    return digest.hexdigest()
