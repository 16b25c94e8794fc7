"""However a run is divided, interrupted or spread out, its results are the same."""

import errno
import os
import signal
import socket
import subprocess
import sys

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import tdmjax
from tdmjax.studies import shards

SETTINGS = {"model": "le2014", "methods": "population,conventional,flattened", "report": False}
SHARDED = SETTINGS | {"shard_rows": 400}
KEYS = ["id", "method", "flat_coef", "levels", "target"]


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
    monkeypatch.setattr("tdmjax.studies.survey._KEPT_BYTES", 0)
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
    assert tdmjax.study(cohort, **SHARDED, out=out, overwrite=True).path == out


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
from tdmjax.engine import run
used, call = set(), run.call
run.call = lambda kernel, device, *rest: used.add(device.id) or call(kernel, device, *rest)
tdmjax.study({str(example)!r}, out={str(tmp_path)!r}, device="cpu", **{SHARDED!r})
assert used == {{0, 1}}, used
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert_same(tdmjax.load_result(tmp_path), whole)


def test_an_encrypted_cluster_is_refused_without_certificates(example):
    pytest.importorskip("distributed")
    with socket.create_server(("127.0.0.1", 0)) as own:
        address = f"tls://127.0.0.1:{own.getsockname()[1]}"
        with pytest.raises(tdmjax.InputError, match="TLS settings"):
            tdmjax.study(example, **SETTINGS, scheduler=address)


def test_a_cluster_that_loses_a_worker_gives_the_same_result(example, tmp_path):
    distributed = pytest.importorskip("distributed")
    learning = SHARDED | {"methods": "conventional,kalman", "levels": "all"}
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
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
