"""The result in a few sentences: what forecast best, by how much, and how sure that is."""

from typing import NamedTuple

import pandas as pd

from tdmjax.report.selection import (
    focus,
    main_scheme,
    named,
    optional,
    standings,
    where,
)
from tdmjax.report.wording import Row, counted, listed, number, stated
from tdmjax.studies.result import Result

_MOST_RIVALS = 4
_LEARNED = "weighted-flattened"


class Answer(NamedTuple):
    headline: str
    paragraphs: list[str]


def answer(result: Result) -> Answer:
    if not result.metrics["n"].any():
        return Answer("No forecast could be scored.", ["The failures below give the reasons."])
    if result.manifest["command"] == "sweep" and len(best := _best_settings(result)):
        found = _of_sweep(best, result)
    else:
        found = _of_ranking(named(standings(result)), result)
        found.paragraphs.append(_flattening(result, focus(result, None)))
    return found._replace(paragraphs=[*filter(None, found.paragraphs)])


def _of_ranking(ranking: pd.DataFrame, result: Result) -> Answer:
    top, *others = ranking.to_dict("records")
    who = _who(top, result)
    scores = (
        f"Its relative root mean square error (rRMSE) was {stated(top, 'rrmse')} and its "
        f"relative bias (rBias) {stated(top, 'rbias', form='+.1f')}, "
        f"on {counted(top['n'], 'level')} from {counted(top['patients'], 'patient')}"
        f"{_under(top['levels'], result)}.{_if_fewer(top, result)}"
    )
    rivals = _rivals(top, others)
    if not rivals:
        return Answer(f"{who} had an rRMSE of {number(top['rrmse'])}%.", [scores])
    if "rrmse_diff" not in ranking:
        caveat = "The methods were not ranked on shared levels, so their errors may not compare."
        return Answer(f"{who} had the lowest rRMSE.", [f"{scores} {caveat}"])
    verdict, certainty = _verdict(top, rivals, ranking)
    if len(rivals) < len(others) and top["name"] != top["method"]:
        certainty += " Its setting was chosen on these same patients, which flatters it."
    if top["method"] == "kalman" and result.manifest["settings"].get("history") == "last":
        certainty += (
            " It fits all earlier levels, and conventional MAP only the preceding occasion's;"
            " --history all gives both the same."
        )
    return Answer(f"{who} {verdict}.", [f"{scores} {_margin(top, rivals)}", certainty])


def _who(row: Row, result: Result) -> str:
    is_unnamed = row["model"] == "external"
    if is_unnamed and row["name"] == "external":
        return "The forecast"
    return f"The {row['name']} method" + f" with {row['model']}" * (not is_unnamed)


def _under(scheme: str, result: Result) -> str:
    is_usual = scheme == "all" and result.metrics["levels"].nunique() == 1
    return "" if is_usual else f", with {scheme} levels fitted"


def _if_fewer(top: Row, result: Result) -> str:
    """Why these figures may differ from those of the table below them."""
    own = where(named(result.metrics), model=top["model"], name=top["name"], levels=top["levels"])
    whole = own["n"].max()
    return f" These are the levels that all ranked methods forecast, of its {whole:,}." * bool(
        top["n"] < whole
    )


def _rivals(top: Row, others: list[Row]) -> list[Row]:
    """Other settings of the leader's own method are not rivals."""
    return [row for row in others if (row["model"], row["method"]) != (top["model"], top["method"])]


def _margin(top: Row, rivals: list[Row]) -> str:
    """The lead over conventional MAP, and over the next model; or else over the runner-up."""
    own = [row for row in rivals if row["model"] == top["model"]]
    usual = [row for row in own if row["method"] == "conventional"] or own
    beaten = [*usual[:1], *[row for row in rivals if row["model"] != top["model"]][:1]]
    leads = [f"{stated(row, 'rrmse_diff', ' points')} under {_rival(row, top)}" for row in beaten]
    return f"That rRMSE is {', and '.join(leads)}."


def _rival(row: Row, top: Row) -> str:
    if row["model"] == top["model"]:
        return f"that of {row['name']}"
    return f"the best of any other model ({row['model']}, {row['name']})"


def _verdict(top: Row, rivals: list[Row], ranking: pd.DataFrame) -> tuple[str, str]:
    if any(pd.isna(row["rrmse_diff_low"]) for row in rivals):
        return "had the lowest rRMSE", "There are no intervals, so this order may be chance."
    close = [row for row in rivals if round(row["rrmse_diff_low"], 6) <= 0]
    share = where(ranking, model=top["model"], method=top["method"])["share_best"].sum()
    wins = f"The method came first in {int(100 * share + 1e-9)}% of resamples of the patients."
    if not close:
        clear = "Every ranked rival was worse, with a paired 95% interval that excludes zero."
        return "forecast best", f"{clear} {wins}"
    return "had the lowest rRMSE, but is not clearly the best", f"{_ties(top, close)} {wins}"


def _ties(top: Row, close: list[Row]) -> str:
    methods = dict.fromkeys(row["method"] for row in close if row["model"] == top["model"])
    models = dict.fromkeys(row["model"] for row in close if row["model"] != top["model"])
    groups = [
        f"{listed([*methods], _MOST_RIVALS, 'or')}{' with the same model' * bool(models)}"
        * bool(methods),
        f"forecasts with {listed([*models], _MOST_RIVALS, 'or')}" * bool(models),
    ]
    return f"These data cannot tell it apart from {', nor from '.join(filter(None, groups))}."


def _best_settings(result: Result) -> pd.DataFrame:
    """Best first, by their error on patients who did not choose them."""
    rows = where(result.best, levels=main_scheme(result))
    return named(rows).sort_values(["rrmse", "apparent_rrmse"])


def _of_sweep(best: pd.DataFrame, result: Result) -> Answer:
    top = best.iloc[0]
    text = (
        f"Of {counted(top['candidates'], 'setting')}, this had the lowest rRMSE"
        f"{_under(top['levels'], result)}{', at an end of the grid' * bool(top['at_edge'])}."
    )
    if top["n"]:
        text += f" On patients who did not choose it, its rRMSE was {stated(top, 'rrmse')}"
        text += f": {_against(top)} against conventional." if pd.notna(top["rrmse_diff"]) else "."
    caveat = "A sweep does not rank models on shared levels, as a study does."
    headline = f"The best setting was {top['name']} with {top['model']}{_gain(top)}."
    flattening = _flattening(result, focus(result, top["model"]))
    repeats = top["method"] == "flattened" and not (result.metrics["method"] == _LEARNED).any()
    return Answer(
        headline, [text, flattening * (not repeats), caveat * (best["model"].nunique() > 1)]
    )


def _gain(row: Row) -> str:
    if pd.isna(row["rrmse_diff_low"]):
        return ""
    if row["rrmse_diff_high"] < 0:
        return ", and it beat conventional MAP"
    if row["rrmse_diff_low"] > 0:
        return ", but conventional MAP did better"
    return ", but it cannot be told apart from conventional MAP"


def _against(row: Row) -> str:
    return stated(row, "rrmse_diff", " points", "+.1f")


def _flattening(result: Result, chosen: dict[str, str]) -> str:
    """The learned weight, never without the best fixed coefficient beside it."""
    learned = where(result.comparisons, method=_LEARNED, **chosen)
    fixed = where(optional(result, "best"), method="flattened", **chosen)
    learned, fixed = (rows.dropna(subset="rrmse_diff") for rows in (learned, fixed))
    if learned.empty and fixed.empty:
        return ""
    changes = [f"the learned weight changed rRMSE by {_against(r)}" for _, r in learned.iterrows()]
    changes += [
        f"the best fixed coefficient ({row['flat_coef']:.3g}) changed "
        f"{'it' if len(learned) else 'rRMSE'} by {_against(row)} on patients who did not choose it"
        for _, row in fixed.iterrows()
    ]
    absent = " No fixed coefficient was scored beside it." * fixed.empty
    return f"Against conventional MAP with {chosen['model']}, {', and '.join(changes)}.{absent}"
