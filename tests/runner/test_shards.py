"""However a run is divided, interrupted or spread out, its results are the same."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import Future
from importlib import metadata
from types import SimpleNamespace

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import tdmjax
from tdmjax.runner import shards

SETTINGS = {"model": "le2014", "methods": "population,conventional,flattened", "report": False}
SHARDED = SETTINGS | {"shard_rows": 400}
KEYS = ["id", "method", "flat_coef", "levels", "target"]
IN_PROCESS = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
    "protocol": "tcp",
    "processes": False,
}


@pytest.fixture(scope="module")
def whole(example):
    return tdmjax.study(example, **SETTINGS)


def assert_same(result, expected):
    for name in ("metrics", "comparisons", "ranking", "regression"):
        assert_frame_equal(getattr(result, name), getattr(expected, name), rtol=1e-6, atol=1e-6)
    ours, theirs = (r.forecasts.sort_values(KEYS, ignore_index=True) for r in (result, expected))
    assert_frame_equal(ours, theirs, rtol=1e-9)
    assert result.manifest["counts"] == expected.manifest["counts"]


def interrupt_after(count):
    def progress(stage, done, total):
        if stage == "Forecasting" and done == count:
            raise KeyboardInterrupt

    return progress


@pytest.fixture
def computed(monkeypatch):
    """The numbers of the shards that get computed."""
    seen, compute = [], shards._compute
    monkeypatch.setattr(shards, "_compute", lambda *a: seen.append(a[-1]) or compute(*a))
    return seen


@pytest.mark.parametrize("workers", [1, 3])
def test_shards_and_workers_change_nothing(example, whole, workers, tmp_path):
    result = tdmjax.study(example, **SHARDED, workers=workers, out=tmp_path)
    assert_same(result, whole)
    assert len(list((tmp_path / "forecasts.parquet").iterdir())) > 3
    assert len(pd.read_parquet(tmp_path / "forecasts.parquet")) == len(whole.forecasts)


def test_a_cohort_too_large_to_keep_is_read_twice(example, whole, monkeypatch):
    monkeypatch.setattr("tdmjax.runner.survey._KEPT_BYTES", 0)
    assert_same(tdmjax.study(example, **SHARDED), whole)


def test_a_sweep_in_shards_gives_the_metrics_of_a_study(example, whole):
    coefs = whole.manifest["settings"]["flat_coefs"]
    swept = tdmjax.sweep(example, "le2014", flat_coefs=coefs, shard_rows=400).metrics
    expected = whole.metrics.query("method != 'population'").reset_index(drop=True)
    assert_frame_equal(swept, expected[swept.columns], rtol=1e-6)


def test_a_sweep_resamples_the_same_patients_as_a_study_when_some_have_no_row(example):
    settings = SHARDED | {"methods": "population", "levels": "mid"}
    swept = tdmjax.sweep(example, **settings).metrics
    assert swept["patients"][0] < 30
    assert_frame_equal(swept, tdmjax.study(example, **settings).metrics[swept.columns])


def test_an_interrupted_run_looks_unfinished_and_resumes(example, whole, tmp_path, computed):
    with pytest.raises(KeyboardInterrupt):
        tdmjax.study(example, **SHARDED, out=tmp_path, progress=interrupt_after(2))
    assert [path.name for path in tmp_path.iterdir()] == [".unfinished"]
    with pytest.raises(tdmjax.InputError, match="no finished result"):
        tdmjax.load_result(tmp_path)
    computed.clear()
    assert_same(tdmjax.study(example, **SHARDED, out=tmp_path, workers=1), whole)
    assert min(computed) == 2
    assert not (tmp_path / ".unfinished").exists()


def test_a_run_is_not_resumed_with_other_inputs_or_settings(example, tmp_path):
    cohort, out = tmp_path / "cohort.csv", tmp_path / "out"
    cohort.write_bytes(example.read_bytes())
    with pytest.raises(KeyboardInterrupt):
        tdmjax.study(cohort, **SHARDED, out=out, progress=interrupt_after(1))
    with pytest.raises(tdmjax.InputError, match="differs in: covariates"):
        tdmjax.study(cohort, **SHARDED, out=out, covariates="frozen")
    pd.read_csv(example).iloc[:-1].to_csv(cohort, index=False)
    with pytest.raises(tdmjax.InputError, match="differs in: inputs"):
        tdmjax.study(cohort, **SHARDED, out=out)
    shutil.copytree(out, tmp_path / "copy")
    assert tdmjax.study(cohort, **SHARDED, out=out, overwrite=True).path == out
    cohort.write_bytes(example.read_bytes())
    assert tdmjax.study(cohort, **SHARDED, out=tmp_path / "copy").metrics["n"].all()


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("mapping", {"drop": {"ID": ["1"]}}, {"drop": {"ID": ["2"]}}),
        ("include", "CODE!=1", "CODE!=2"),
    ],
)
def test_a_run_is_not_resumed_with_another_withheld_value(example, tmp_path, name, first, second):
    cohort, settings = pd.read_csv(example).eval("CODE = ID"), SHARDED | {"out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        tdmjax.study(cohort, **settings, **{name: first}, progress=interrupt_after(1))
    with pytest.raises(tdmjax.InputError, match=f"differs in: {name}\\."):
        tdmjax.study(cohort, **settings, **{name: second})
    assert "1" not in set(tdmjax.study(cohort, **settings, **{name: first}).forecasts["id"])


@pytest.fixture(scope="module")
def interrupted(example, tmp_path_factory):
    out = tmp_path_factory.mktemp("interrupted")
    with pytest.raises(KeyboardInterrupt):
        tdmjax.study(example, **SHARDED, out=out, progress=interrupt_after(3))
    return out


def emptied(path):
    path.write_bytes(b"")


def zeroed_in_the_middle(path):
    content = path.read_bytes()
    path.write_bytes(content[:100] + bytes(len(content) - 200) + content[-100:])


def replaced_by_the_first_shard(path):
    for file in path.parent.glob("00000.*"):
        shutil.copyfile(file, file.with_name(file.name.replace("00000", "00001")))


@pytest.mark.parametrize(
    ("name", "damage", "again"),
    [
        ("shards/00001.forecasts.parquet", emptied, [1]),
        ("shards/00001.fits.parquet", zeroed_in_the_middle, [1]),
        ("shards/00001.forecasts.parquet", os.remove, [1]),
        ("shards/00001.npz", emptied, [1]),
        ("shards/00001.json", emptied, [1]),
        ("shards/00001.json", replaced_by_the_first_shard, [1]),
        ("run.json", emptied, [0, 1, 2]),
        ("run.json", os.remove, [0, 1, 2]),
        ("moving.json", emptied, []),
    ],
)
def test_what_is_damaged_is_computed_again(
    example, whole, interrupted, tmp_path, computed, name, damage, again
):
    shutil.copytree(interrupted, out := tmp_path / "out")
    damage(out / ".unfinished" / name)
    assert_same(tdmjax.study(example, **SHARDED, out=out), whole)
    assert sorted(index for index in computed if index < 3) == again
    assert not (out / ".unfinished").exists()


def test_every_file_is_on_the_disk_before_the_manifest_says_so(example, tmp_path, monkeypatch):
    synced = set()

    def record(descriptor):
        if not (tmp_path / "manifest.json").exists():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record)
    files = tdmjax.study(example, **SHARDED, out=tmp_path).manifest["files"]
    assert {(tmp_path / name).stat().st_ino for name in files} <= synced


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_run_is_refused_while_the_first_is_at_work(example, whole, tmp_path, overwrite):
    def second():
        return tdmjax.study(example, **SHARDED, out=tmp_path, history="all", overwrite=overwrite)

    def intrude(stage, done, total):
        if stage == "Forecasting" and done in (0, 2):
            with pytest.raises(tdmjax.InputError, match="in use by another run"):
                second()

    assert_same(tdmjax.study(example, **SHARDED, out=tmp_path, progress=intrude), whole)
    if overwrite:
        assert second().manifest["settings"]["history"] == "all"


def test_a_result_that_appears_while_the_cohort_is_read_is_not_replaced(example, tmp_path):
    def overtake(stage, done, total):
        if stage == "Reading":
            tdmjax.study(example, **SETTINGS, out=tmp_path, seed=7)

    with pytest.raises(tdmjax.InputError, match="already holds a result"):
        tdmjax.study(example, **SETTINGS, out=tmp_path, progress=overtake)
    assert tdmjax.load_result(tmp_path).manifest["settings"]["seed"] == 7
    assert not (tmp_path / ".unfinished").exists()


def test_a_killed_run_leaves_its_folder_free(example, whole, tmp_path, computed):
    script = f"""
import tdmjax
def pause(stage, done, total):
    if stage == "Forecasting" and done == 2:
        input("paused\\n")
tdmjax.study({str(example)!r}, out={str(tmp_path)!r}, progress=pause, **{SHARDED!r})
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as first:
        assert first.stdout.readline() == "paused\n"
        with pytest.raises(tdmjax.InputError, match="in use by another run"):
            tdmjax.study(example, **SHARDED, out=tmp_path)
        first.kill()
    assert_same(tdmjax.study(example, **SHARDED, out=tmp_path), whole)
    assert min(computed) == 2


def test_a_run_stopped_while_its_result_is_moved_resumes(example, whole, tmp_path, monkeypatch):
    def stop(draft, path):
        if path.name == "manifest.json":
            raise KeyboardInterrupt
        draft.replace(path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tdmjax.runner.folder.replace_durably", stop)
        tdmjax.study(example, **SHARDED, out=tmp_path)
    assert (tmp_path / "metrics.parquet").exists()
    assert_same(tdmjax.study(example, **SHARDED, out=tmp_path), whole)


def test_a_full_disk_loses_no_finished_shard(example, whole, tmp_path, monkeypatch, computed):
    write = shards.write_atomically

    def until_full(path, content):
        if path.name.startswith("00002"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, content)

    monkeypatch.setattr(shards, "write_atomically", until_full)
    with pytest.raises(tdmjax.InputError, match=r"No space left.*Finished shards are kept"):
        tdmjax.study(example, **SHARDED, out=tmp_path)
    monkeypatch.setattr(shards, "write_atomically", write)
    computed.clear()
    assert_same(tdmjax.study(example, **SHARDED, out=tmp_path), whole)
    assert min(computed) == 2


def test_several_devices_share_the_shards(example, whole, tmp_path):
    script = f"""
import tdmjax
from tdmjax.engine import work
used, launch = set(), work.launch
work.launch = lambda kernel, device, *rest: used.add(device.id) or launch(kernel, device, *rest)
tdmjax.study({str(example)!r}, out={str(tmp_path)!r}, device="cpu", **{SHARDED!r})
assert used == {{0, 1}}, used
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert_same(tdmjax.load_result(tmp_path), whole)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_an_encrypted_cluster_is_refused_until_there_are_certificates(example, whole, tmp_path):
    dask, distributed = map(pytest.importorskip, ("dask", "distributed"))
    key, cert = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True)
    roles = {role: {"key": key, "cert": cert} for role in ("client", "scheduler", "worker")}
    tls = {
        "distributed.comm.tls": dask.config.get("distributed.comm.tls") | {"ca-file": cert} | roles
    }
    with dask.config.set(tls):
        encrypted = IN_PROCESS | {"protocol": "tls", "security": distributed.Security()}
    with distributed.LocalCluster(n_workers=1, **encrypted) as cluster:
        settings = SETTINGS | {"scheduler": cluster.scheduler_address}
        with pytest.raises(tdmjax.InputError, match="TLS settings"):
            tdmjax.study(example, **settings)
        with dask.config.set(tls):
            assert_same(tdmjax.study(example, **settings), whole)


@pytest.fixture(scope="module")
def cluster():
    """The address of a cluster inside this process."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=1, **IN_PROCESS) as cluster:
        yield cluster.scheduler_address


def test_a_cluster_serves_once_dask_is_installed(example, whole, cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "distributed", None)
        with pytest.raises(tdmjax.InputError, match='Install the "cluster" extra'):
            tdmjax.study(example, **SETTINGS, scheduler=cluster)
    extra = [x for x in metadata.requires("tdmjax") if re.search("extra == .cluster.", x)]
    assert any(x.startswith("distributed") for x in extra)
    assert_same(tdmjax.study(example, **SETTINGS, scheduler=cluster), whole)


def test_a_wrong_address_is_corrected(example, whole, cluster):
    with pytest.raises(tdmjax.InputError, match="Check the address"):
        tdmjax.study(example, **SETTINGS, scheduler=cluster.replace("tcp:", "tpc:"))
    assert_same(tdmjax.study(example, **SETTINGS, scheduler=cluster), whole)


@pytest.mark.parametrize("failure", ["killed", "cancelled", "disconnected"])
def test_a_run_whose_cluster_lost_a_shard_resumes(
    example, whole, cluster, tmp_path, monkeypatch, failure
):
    from distributed import KilledWorker
    from distributed.cfexecutor import ClientExecutor
    from distributed.comm import CommClosedError

    submit, submitted, lost = ClientExecutor.submit, [], Future()
    if failure == "cancelled":
        lost.cancel()
    else:
        killed = KilledWorker("shard", SimpleNamespace(address=cluster), 3)
        lost.set_exception(killed if failure == "killed" else CommClosedError())

    def losing_the_third(*arguments):
        submitted.append(arguments[-1])
        return lost if len(submitted) == 3 else submit(*arguments)

    monkeypatch.setattr(ClientExecutor, "submit", losing_the_third)
    settings = SHARDED | {"scheduler": cluster, "out": tmp_path}
    with pytest.raises(tdmjax.InputError, match=r"lost a shard.*run the same command again"):
        tdmjax.study(example, **settings)
    before = len(submitted)
    assert_same(tdmjax.study(example, **settings), whole)
    assert min(submitted[before:]) == 2


def test_a_cluster_without_workers_is_refused_until_it_has_one(example, whole, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(shards, "_SECONDS_WITHOUT_WORKERS", 2)
    with distributed.LocalCluster(n_workers=0, **IN_PROCESS) as cluster:
        with pytest.raises(tdmjax.InputError, match="no workers"):
            tdmjax.study(example, **SETTINGS, scheduler=cluster.scheduler_address)
        cluster.scale(1)
        cluster.wait_for_workers(1)
        assert_same(tdmjax.study(example, **SETTINGS, scheduler=cluster.scheduler_address), whole)


def test_a_cluster_that_loses_a_worker_gives_the_same_result(example, tmp_path):
    distributed = pytest.importorskip("distributed")
    learning = SHARDED | {"methods": "conventional,kalman", "levels": "all"}
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    killed = []
    with distributed.LocalCluster(n_workers=2, **local) as cluster, cluster.get_client() as client:
        victim = min(client.run(os.getpid).values())

        def kill_midway(stage, done, total):
            if stage == "Forecasting" and done == 1:
                killed.append(os.kill(victim, signal.SIGKILL))

        address = cluster.scheduler_address
        result = tdmjax.study(
            example, **learning, scheduler=address, out=tmp_path, progress=kill_midway
        )
    assert killed
    assert_same(result, tdmjax.study(example, **learning | {"shard_rows": None}))


def test_a_shard_to_which_the_model_does_not_apply_adds_up_with_the_others():
    cohort = tdmjax.simulate(8, seed=1)
    cohort["SCR"] = cohort["SCR"].where(cohort["ID"] > 2)
    options = {"methods": "posterior", "levels": "all", "report": False}
    one, many = (tdmjax.study(cohort, "le2014", **options, shard_rows=x) for x in (None, 1))
    assert_frame_equal(many.metrics, one.metrics)
