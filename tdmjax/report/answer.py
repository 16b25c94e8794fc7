"""The result in a few sentences: what forecast best, by how much, and how sure that is."""

from typing import NamedTuple

import pandas as pd

from tdmjax.evaluation.best import LEAST_COVERAGE
from tdmjax.evaluation.ranking import lacking
from tdmjax.registry import (
    CONVENTIONAL,
    CONVENTIONAL_ALL,
    FLATTENED,
    LEARNED_METHODS,
    POPULATION,
    REFERENCES,
    WEIGHTED,
)
from tdmjax.report.selection import (
    against_own_map,
    focus,
    main_scheme,
    matched,
    named,
    one_of_two,
    ranked_variants,
    scored,
    where,
)
from tdmjax.runner.result import Result
from tdmjax.wording import Row, counted, listed, number, stated

_MOST_NAMED = 4
_BEST, _NOT_CLEARLY = "forecast best", "had the lowest rRMSE, but is not clearly the best"
_CLEAR = "Every other ranked method was worse, with a paired 95% interval that excludes zero."
# MAP leaves out the odd level that has no likelihood, which another method may count.
_STRAY_LEVELS = 0.05
_TRAININGS = {
    "cross-fitted": "trained on this cohort, cross-fitted by patient",
    "same cohort": "trained on this cohort without cross-fitting, which flatters the result",
    "file": "trained beforehand and read from a file",
    "unknown": "trained, and the table does not say on whom",
}


class Answer(NamedTuple):
    headline: str
    paragraphs: list[str]


def answer(result: Result) -> Answer:
    if not result.metrics["n"].any():
        return Answer("No forecast could be scored.", ["The failures below give the reasons."])
    if result.manifest["command"] == "sweep" and len(best := _best_settings(result)):
        found = _of_sweep(best, result)
    else:
        found = _of_ranking(named(ranked_variants(result)), result)
        found.paragraphs.extend(_of_leading_model(result, focus(result, None)))
    return found._replace(paragraphs=[*filter(None, found.paragraphs)])


def _of_leading_model(result: Result, chosen: dict[str, str]) -> list[str]:
    texts = (write(result, chosen) for write in (_levels_and_training, _flattening, _one_level))
    paragraphs = [text for text in texts if text]
    if paragraphs and result.metrics["model"].nunique() > 1:
        paragraphs[0] = f"What follows is for {chosen['model']}. {paragraphs[0]}"
    return paragraphs


def _of_ranking(ranking: pd.DataFrame, result: Result) -> Answer:
    top, *others = ranking.to_dict("records")
    who = _who(top, result)
    scores = (
        f"Its relative root mean square error (rRMSE) was {stated(top, 'rrmse')} and its "
        f"relative bias (rBias) {stated(top, 'rbias', form='+.1f')}, "
        f"on {counted(top['n'], 'level')} from {counted(top['patients'], 'patient')}"
        f"{_under(top['levels'], result)}."
    )
    competitors = _competitors(top, others, result)
    if not competitors:
        return Answer(f"{who} had an rRMSE of {number(top['rrmse'])}%.", [scores])
    if "rrmse_diff" not in ranking:
        caveat = "The methods were not ranked on shared levels, so their errors may not compare."
        return Answer(f"{who} had the lowest rRMSE.", [f"{scores} {caveat}"])
    settings = where(ranking, model=top["model"], method=top["method"])
    verdict, certainty = _verdict(top, competitors, settings)
    if len(settings) > 1 and top["name"] != top["method"]:
        certainty += " Its setting was chosen on these same patients, which flatters it."
        if verdict == _BEST and _gain_fails_cross_validation(top, result):
            verdict = _NOT_CLEARLY
            certainty += " Cross-validated, it is not clearly better than MAP."
    if _saw_more(result, top, competitors):
        verdict = "had the lowest rRMSE, but saw more levels than the others"
        certainty += f" To compare it on equal information, add the method {CONVENTIONAL_ALL}."
    lead = f"{scores} {_margin(top, competitors, result)} {_if_fewer(top, result)}"
    return Answer(f"{who} {verdict}.", [lead.strip(), certainty])


def _gain_fails_cross_validation(top: Row, result: Result) -> bool:
    """Whether the leader's gain over MAP is in doubt once its setting is cross-validated."""
    best = where(result.best, model=top["model"], method=top["method"], levels=top["levels"])
    return bool((against_own_map(best)["rrmse_diff_high"] >= 0).any())


def _who(row: Row, result: Result) -> str:
    is_unnamed = row["model"] == "external"
    if is_unnamed and row["name"] == "external":
        return "The forecast"
    model = "" if is_unnamed else f" with {row['model']}"
    trained = ", trained on this cohort," if trained_here(result, row) else ""
    return f"The {row['name']} method{model}{trained}"


def _under(scheme: str, result: Result) -> str:
    is_usual = scheme == "all" and result.metrics["levels"].nunique() == 1
    return "" if is_usual else f", with {scheme} levels fitted"


def _if_fewer(top: Row, result: Result) -> str:
    """Why the ranking's figures may differ from those of the table below, and who is the cause."""
    most = where(result.metrics, levels=top["levels"])["n"].max()
    if top["n"] >= most:
        return ""
    causes = lacking(result.metrics, result.failures, top["levels"])
    return (
        f"The ranking rests on the {top['n']:,} of {most:,} levels that all ranked methods "
        f"forecast. {causes}"
    )


def _competitors(top: Row, others: list[Row], result: Result) -> list[Row]:
    """Without other settings of the leader's own method, or the same MAP renamed."""
    is_one_map = top["method"] in REFERENCES and result.manifest["settings"].get("history") == "all"
    same = REFERENCES if is_one_map else (top["method"],)
    return [row for row in others if row["model"] != top["model"] or row["method"] not in same]


def _margin(top: Row, competitors: list[Row], result: Result) -> str:
    """The lead over the MAP that saw the same levels, or else the runner-up; then the next model.

    Of the competitors, those that saw the same levels as the leader come first.
    """
    on_all = _on_all_levels(result, top["levels"])
    saw_all = (top["model"], top["name"]) in on_all
    reference = CONVENTIONAL_ALL if saw_all else CONVENTIONAL
    competitors = sorted(competitors, key=lambda r: ((r["model"], r["name"]) in on_all) != saw_all)
    own = [row for row in competitors if row["model"] == top["model"]]
    usual = [row for row in own if row["method"] == reference] or own
    beaten = [*usual[:1], *[row for row in competitors if row["model"] != top["model"]][:1]]
    leads = [
        f"{stated(row, 'rrmse_diff', ' points')} under {_competitor(row, top)}" for row in beaten
    ]
    return f"That rRMSE is {', and '.join(leads)}."


def _competitor(row: Row, top: Row) -> str:
    if row["model"] == top["model"]:
        is_on_all = row["method"] == CONVENTIONAL_ALL
        return f"that of {row['name']}{', MAP on all earlier levels' if is_on_all else ''}"
    return f"that of the next model ({row['model']}, {row['name']})"


def _verdict(top: Row, competitors: list[Row], settings: pd.DataFrame) -> tuple[str, str]:
    if any(pd.isna(row["rrmse_diff_low"]) for row in competitors):
        return "had the lowest rRMSE", "There are no intervals, so this order may be chance."
    close = [row for row in competitors if round(row["rrmse_diff_low"], 6) <= 0]
    shares = settings["share_best"]
    who = "At one setting or another, the method" if len(shares) > 1 else "The method"
    wins = f"{who} came first in {int(100 * shares.sum() + 1e-9)}% of resamples of the patients."
    if not close:
        return _BEST, f"{_CLEAR} {wins}"
    return _NOT_CLEARLY, f"{_ties(top, close)} {wins}"


def _ties(top: Row, close: list[Row]) -> str:
    methods = dict.fromkeys(row["method"] for row in close if row["model"] == top["model"])
    models = dict.fromkeys(row["model"] for row in close if row["model"] != top["model"])
    groups = [listed([*methods], _MOST_NAMED, "or")] if methods else []
    if models:
        groups = [f"{group} with the same model" for group in groups]
        groups.append(f"forecasts with {listed([*models], _MOST_NAMED, 'or')}")
    return f"These data cannot tell it apart from {', nor from '.join(groups)}."


def _best_settings(result: Result) -> pd.DataFrame:
    """Best first, by cross-validated error. A sweep has no shared levels, so gaps put one last."""
    rows = where(result.best, levels=main_scheme(result))
    rows = against_own_map(rows.assign(has_gaps=rows["n"] < LEAST_COVERAGE * rows["n"].max()))
    return named(rows).sort_values(["has_gaps", "rrmse", "apparent_rrmse"])


def _of_sweep(best: pd.DataFrame, result: Result) -> Answer:
    top = best.iloc[0]
    text = (
        f"Of {counted(top['candidates'], 'setting')}, this had the lowest rRMSE"
        f"{_under(top['levels'], result)}{', at an end of the grid' if top['at_edge'] else ''}."
    )
    if pd.notna(top["rrmse"]):
        text += f" Cross-validated, its rRMSE was {stated(top, 'rrmse')}"
        text += (
            f": {change(top)} against {top['reference']}." if pd.notna(top["rrmse_diff"]) else "."
        )
    trained = ", trained on this cohort" if trained_here(result, top) else ""
    headline = f"The best setting was {top['name']} with {top['model']}{trained}{_gain(top)}."
    chosen = focus(result, top["model"])
    paragraphs = [text, _levels_and_training(result, chosen)]
    if top["method"] != FLATTENED or (result.metrics["method"] == WEIGHTED).any():
        paragraphs.append(_flattening(result, chosen))
    if passed_over := [f"{r.method} with {r.model}" for r in best.itertuples() if r.has_gaps]:
        paragraphs.append(
            f"Not considered, for forecasting fewer levels: {listed(passed_over)}. "
            "A study ranks all of them on the levels that they share."
        )
    return Answer(headline, paragraphs)


def _gain(row: Row) -> str:
    reference = (
        "MAP on the same levels" if row["reference"] == CONVENTIONAL_ALL else "conventional MAP"
    )
    if pd.isna(row["rrmse_diff_low"]):
        return ""
    if row["rrmse_diff_high"] < 0:
        return f", and it beat {reference}"
    if row["rrmse_diff_low"] > 0:
        return f", but {reference} did better"
    return f", but it cannot be told apart from {reference}"


def _flattening(result: Result, chosen: dict[str, str]) -> str:
    """The learned weight, never without the best fixed coefficient beside it."""
    learned = matched(where(result.comparisons, method=WEIGHTED, **chosen))
    fixed = where(result.best, method=FLATTENED, **chosen).dropna(subset="rrmse_diff")
    changes = [
        f"the learned weight changed rRMSE by {change(row)} against {row['reference']}"
        for _, row in learned.iterrows()
    ]
    changes += [
        f"the best fixed coefficient ({row['flat_coef']:.3g}), cross-validated, changed "
        f"{'it' if len(learned) else 'rRMSE'} by {change(row)} against {CONVENTIONAL}"
        for _, row in fixed.iterrows()
    ]
    absent = " No fixed coefficient was scored beside it." if fixed.empty else ""
    return f"With {chosen['model']}, {', and '.join(changes)}.{absent}" if changes else ""


def _one_level(result: Result, chosen: dict[str, str]) -> str:
    """The paper's question: does one level do as well as two?"""
    if "schemes" not in result.names:
        return ""
    rows = where(one_of_two(result), model=chosen["model"], method=CONVENTIONAL)
    changes = [
        f"{change(row)} for a {row['levels']} ({counted(row['n'], 'forecast')})"
        for _, row in rows.dropna(subset="rrmse_diff_low").iterrows()
    ]
    opening = "On the same forecasts, one level in place of two changed the rRMSE of"
    return f"{opening} {CONVENTIONAL} by {listed(changes)}." if changes else ""


def change(row: Row) -> str:
    return stated(row, "rrmse_diff", " points", "+.1f")


def _on_all_levels(result: Result, scheme: str) -> set[tuple[str, str]]:
    """The model and name of each variant whose MAP is the one on all earlier levels."""
    rows = named(where(result.comparisons, levels=scheme))
    rows = rows[rows.filter(["reference"]).eq(CONVENTIONAL_ALL).any(axis=1)]
    return set(zip(rows["model"], rows["name"], strict=True))


def _saw_more(result: Result, top: Row, competitors: list[Row]) -> bool:
    """Whether `top` saw more levels than the others, with no MAP on those levels among them."""
    if CONVENTIONAL_ALL in {row["method"] for row in (top, *competitors)}:
        return False
    variant = {name: top[name] for name in ("model", "name", "levels")}
    own = where(named(result.comparisons), **variant).iloc[0]
    on_all = result.manifest.get("on_all_levels", [])
    on_fewer = {row["method"] for row in competitors} - {*on_all, POPULATION}
    fitted_more = own.get("more_levels", 0) > _STRAY_LEVELS * own["n"]
    return bool(fitted_more or (top["method"] in on_all and on_fewer))


def _levels_and_training(result: Result, chosen: dict[str, str]) -> str:
    """What earlier levels gain by themselves, and which methods saw them or were trained."""
    rows = matched(where(result.comparisons, **chosen))
    methods = list(where(rows, reference=CONVENTIONAL_ALL)["method"].unique())
    sentences = [
        f"MAP on all earlier levels ({CONVENTIONAL_ALL}) changed rRMSE by {change(row)} against "
        f"{CONVENTIONAL}."
        for _, row in where(rows, method=CONVENTIONAL_ALL).iterrows()
    ]
    if methods:
        sentences.append(
            f"The methods that see all earlier levels ({listed(methods)}) are measured against "
            f"{CONVENTIONAL_ALL}."
        )
    return " ".join([*sentences, *_trainings(result, chosen["model"])])


def trained_here(result: Result, row: Row) -> bool:
    return _training(result, row["model"], row["method"]) in ("cross-fitted", "same cohort")


def _trainings(result: Result, model: str) -> list[str]:
    """Which of a model's methods were trained, and on whom."""
    groups: dict[str, list[str]] = {}
    for method in where(scored(result), model=model)["method"].unique():
        if kind := _training(result, model, method):
            groups.setdefault(kind, []).append(method)
    return [
        f"The {listed(methods)} {'methods were' if methods[1:] else 'method was'} "
        f"{_TRAININGS[kind]}."
        for kind, methods in groups.items()
    ]


def _training(result: Result, model: str, method: str) -> str | None:
    """A key of `_TRAININGS`, or None for a method that learns nothing."""
    learned = result.manifest.get("learned", {}).get(model, {}).get(method)
    if learned is None:
        return "unknown" if method in LEARNED_METHODS else None
    if learned["origin"] != "file":
        return "cross-fitted"
    return "same cohort" if learned.get("same_cohort") else "file"
