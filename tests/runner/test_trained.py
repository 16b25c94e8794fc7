"""A trained file belongs to the text of its model."""

import hashlib
import json

import pytest
from pandas.testing import assert_frame_equal

import tdmjax

TEXT = tdmjax.load_model("le2014").text
KALMAN = {"methods": "kalman", "levels": "all"}
HALVED = ("0.258", "0.129")


@pytest.fixture(scope="module")
def cohort():
    return tdmjax.simulate(40, seed=3)


@pytest.fixture(scope="module")
def trained(cohort, tmp_path_factory):
    file = tmp_path_factory.mktemp("trained") / "trained.json"
    tdmjax.train(cohort, "le2014", **KALMAN, out=file)
    return file


def changed(folder, old, new):
    assert old in TEXT
    (folder / "model.toml").write_text(TEXT.replace(old, new), "utf-8")
    return folder / "model.toml"


def applied(cohort, model, file):
    return tdmjax.study(cohort, model, **KALMAN, trained=file, report=False)


def in_format_1(file, folder, name):
    """Format 1 had no `models`. Its checksum was of the sorted JSON below the heading."""
    document = json.loads(file.read_text().replace('"le2014"', f'"{name}"'))
    content = {key: document[key] for key in ("methods", "etas", "settings", "inputs", "notices")}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    heading = {"format": document["format"], "version": 1, "sha256": digest}
    (folder / "old.json").write_text(json.dumps(heading | content))
    return folder / "old.json"


@pytest.mark.parametrize(
    "change",
    [HALVED, ("CL = 0.1681", "CL = 0.2"), ("proportional_sd = 0.28", "proportional_sd = 0.1")],
)
def test_a_changed_model_is_refused_whatever_its_name(cohort, trained, tmp_path, change):
    with pytest.raises(tdmjax.InputError, match="another le2014, whose formulas or numbers differ"):
        applied(cohort, changed(tmp_path, *change), trained)


def test_training_again_mends_that(cohort, tmp_path):
    model = changed(tmp_path, *HALVED)
    tdmjax.train(cohort, model, **KALMAN, out=tmp_path / "again.json")
    result = applied(cohort, model, tmp_path / "again.json")
    assert result.manifest["learned"]["le2014"]["kalman"]["origin"] == "file"
    with pytest.raises(tdmjax.InputError, match="another le2014"):
        applied(cohort, "le2014", tmp_path / "again.json")


@pytest.mark.parametrize(
    "change",
    [("[error]", "# Checked.\n\n[error]"), ("138 children", "138 infants"), ('"le2014"', '"ours"')],
)
def test_comments_and_descriptions_do_not_make_another_model(cohort, trained, tmp_path, change):
    models = ("le2014", changed(tmp_path, *change))
    assert_frame_equal(*(applied(cohort, x, trained).forecasts[["forecast"]] for x in models))


def test_format_1_opens_and_a_library_model_is_held_to_its_text(cohort, trained, tmp_path):
    old = in_format_1(trained, tmp_path, "le2014")
    result, expected = applied(cohort, "le2014", old), applied(cohort, "le2014", trained)
    assert_frame_equal(result.forecasts, expected.forecasts)
    assert "of format 1" in " ".join(result.manifest["notices"])
    assert "of format 1" not in " ".join(expected.manifest["notices"])
    with pytest.raises(tdmjax.InputError, match="another le2014"):
        applied(cohort, changed(tmp_path, *HALVED), old)


def test_format_1_knows_any_other_model_by_its_name(cohort, trained, tmp_path):
    old = in_format_1(trained, tmp_path, "ours")
    result = applied(cohort, changed(tmp_path, '"le2014"', '"ours"'), old)
    assert "a change to that model since cannot be seen" in " ".join(result.manifest["notices"])
    with pytest.raises(tdmjax.InputError, match="trained for ours, not for this model le2014"):
        applied(cohort, "le2014", old)


def test_a_file_that_is_absent_or_changed_is_trained_again(cohort, trained, tmp_path):
    with pytest.raises(tdmjax.InputError, match=r"cannot be read.*Check its name"):
        applied(cohort, "le2014", file := tmp_path / "trained.json")
    file.write_text(trained.read_text().replace('"trend"', '"drift"'))
    with pytest.raises(tdmjax.InputError, match=r"has changed\. Train it again"):
        applied(cohort, "le2014", file)
    tdmjax.train(cohort, "le2014", **KALMAN, out=file, overwrite=True)
    assert_frame_equal(*(applied(cohort, "le2014", x).forecasts for x in (file, trained)))


def test_a_later_format_is_opened_by_a_later_release(cohort, trained, tmp_path, monkeypatch):
    expected, document = applied(cohort, "le2014", trained), json.loads(trained.read_text())
    document["version"] += 1
    (later := tmp_path / "later.json").write_text(json.dumps(document))
    with pytest.raises(tdmjax.InputError, match="Upgrade tdmjax"):
        applied(cohort, "le2014", later)
    monkeypatch.setattr("tdmjax.runner.training.VERSION", document["version"])
    assert_frame_equal(applied(cohort, "le2014", later).forecasts, expected.forecasts)


def test_a_file_brings_its_own_marker(cohort, tmp_path):
    marked, file = cohort.assign(CYSC=2 * cohort["SCR"]), tmp_path / "trained.json"
    tdmjax.train(marked, "le2014", **KALMAN, kalman_marker="CYSC", out=file)
    named = tdmjax.study(
        marked, "le2014", **KALMAN, kalman_marker="CYSC", trained=file, report=False
    )
    assert_frame_equal(applied(marked, "le2014", file).forecasts, named.forecasts)
