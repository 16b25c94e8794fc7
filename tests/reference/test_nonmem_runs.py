"""Whole NONMEM runs from their unedited streams, against what NONMEM published."""

import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tdmjax
from tdmjax.errors import InputError

STREAMS = {
    "acop_npde": "model/nonmem/basic/1/1.ctl",
    "eta_on_residual": "iiv_on_ruv.ctl",
    "lorlatinib_time_clearance": "lorlatinib_sim_est/mod_lorlatinib_estimate.mod",
    "m3_laplace": "ad3tr4_loqb_lap.ctl",
    "moxonidine_iov": "mox1.mod",
    "pheno_focei": "pheno_real.mod",
    "propofol_3cmt_speed": "control.ctl",
    "saturable_two_outputs": "r2complb_foce3.ctl",
    "savic_transit": "savic_transit.ctl",
    "sparse_speed": "control.ctl",
    "tutorial504_foce_saem": "504_foce.ctl",
    "warfarin_lag_ode": "run002.ctl",
    "warfarin_turnover": "pk.turnover.emax3.nmctl",
    "zero_order_depot": "oral_depot_d1.ctl",
}
# The table that has PRED.
TABLES = {
    "acop_npde": "model/nonmem/basic/1/1.tab",
    "m3_laplace": "ad3tr4_loqb_lap.tab",
    "pheno_focei": "pheno_real.tab",
    "tutorial504_foce_saem": "504_foce.tab",
    "warfarin_lag_ode": "run002.csv",
    "warfarin_turnover": "pk.turnover.emax3.pred",
    "savic_transit": "results/savic.tab",
    "zero_order_depot": "oral_depot_d1.sdtab",
}
# What iiv_on_ruv.lst prints, which is all that was published of that run.
PRINTED = "THETA1 THETA2 THETA3 SIGMA(1,1) OMEGA(1,1) OMEGA(2,2) OMEGA(3,3) OMEGA(4,4) OBJ"


def table(path):
    """The last table of a NONMEM output file."""
    text = re.sub(r",(?![\d,]+\))", " ", path.read_text().rpartition("TABLE")[2])
    return pd.read_csv(io.StringIO(text), sep=r"\s+", skiprows=1)


def with_its_ext(folder, name):
    """The stream, with its final estimates put beside it where they were published elsewhere."""
    stream = folder / STREAMS[name]
    ext = stream.with_suffix(".ext")
    if name == "savic_transit":
        for suffix in ("ext", "phi"):
            shutil.copy(folder / f"results/savic_transit.{suffix}", folder)
    elif name.endswith("_speed"):
        lines = (folder / "generate_results.nonmem.txt").read_text().splitlines()[:2]
        ext.write_text("\n".join(["TABLE", *(line.split(maxsplit=1)[1] for line in lines)]))
    elif name == "eta_on_residual":
        values = ".126 7.74 .86 .00806 .0964 .0317 .227 .19 567.372"
        ext.write_text(f"TABLE\nITERATION {PRINTED}\n-1000000000 {values}")
    return stream


def check_predictions(model, folder, name, predictions):
    published = table(folder / TABLES[name])
    levels = tdmjax.check(folder / STREAMS[name]).cohort.events["evid"].to_numpy() == 0
    assert len(published) == len(levels)
    expected = published["PREDV" if name == "m3_laplace" else "PRED"].to_numpy()[levels]
    ours = np.log(predictions["pred"]) if model.error.form == "log" else predictions["pred"]
    print(f"\n{name}: PRED {np.max(np.abs(ours - expected) / (np.abs(expected) + 1e-5)):.1e}")
    assert_allclose(ours, expected, rtol=2e-4, atol=1e-9)


def check_modes(model, phi, parameters):
    ours = parameters[[f"eta_{name}" for name in model.etas]].to_numpy()
    apart = np.abs(ours - phi.filter(like="ETA(").to_numpy()).max(axis=1)
    is_lower = parameters["ofv"].to_numpy() < phi["OBJ"].to_numpy() - 1e-3
    print(f"\nmodes {apart[~is_lower].max():.1e}; our objective is lower in {is_lower.sum()}")
    assert ((apart < 1e-3) | is_lower).all(), apart.max()


@pytest.mark.parametrize("name", STREAMS)
def test_a_run_agrees_with_nonmem(reference, tmp_path, name):
    folder = shutil.copytree(reference / "nonmem_runs" / name, tmp_path / name)
    stream = with_its_ext(folder, name)
    result, model = tdmjax.fit(stream, progress=False), tdmjax.load_model(stream)
    parameters, ext, phi = result.parameters, stream.with_suffix(".ext"), stream.with_suffix(".phi")
    assert set(parameters["status"]) == set(result.predictions["status"]) == {"ok"}
    assert ("final estimates" in result.manifest["notices"][0]) == ext.exists()
    if name in TABLES:
        check_predictions(model, folder, name, result.predictions)
    if name in ("lorlatinib_time_clearance", "zero_order_depot"):  # neither has a FOCE objective
        return
    objective = table(ext).query("ITERATION == -1000000000")["OBJ"].item()
    if phi.exists():
        check_modes(model, table(phi), parameters)
    if name == "warfarin_lag_ode":  # behind a kink, subject 9 has a lower minimum than NONMEM's
        (gain,) = (table(phi)["OBJ"] - parameters["ofv"])[parameters["id"] == "9"]
        assert gain > 0
        objective -= gain
    margin = 1.0 if name == "m3_laplace" else 0.05  # its README explains that
    print(f"\n{name}: objective {parameters['ofv'].sum() - objective:+.1e}")
    assert parameters["ofv"].sum() == pytest.approx(objective, abs=margin)


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ("mixture_foce/pmixture_foce.ctl", r"\$MIX, line 14: a mixture"),
        ("mtime_saem/nonmem/xgxr236.mod", r"\$PK, line 17: setting MTIME"),
    ],
)
def test_what_is_not_understood_is_refused_with_its_record_and_line(reference, stream, message):
    with pytest.raises(InputError, match=message):
        tdmjax.fit(reference / "nonmem_runs" / stream)
