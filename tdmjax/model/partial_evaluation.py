"""Split a model's steps into terms, evaluated once, and the little that each fit must repeat."""

from collections.abc import Mapping, Sequence

from tdmjax.model.population import DISPOSITION_PARAMETERS, DOSE_PARAMETERS, PARAMETERS, Structure
from tdmjax.model.program import Program, Step


def split(steps: Sequence[Step], lines: Mapping[str, int]) -> tuple[Program, Structure]:
    """The program of the terms, and the structure that combines them with the etas."""
    names = tuple(name for name in PARAMETERS if name in lines)
    whole = Program.needed_for(steps, [lines[name] for name in names])
    random = _touched_by_etas(whole)
    terms, residual = _cut(whole, random)
    return terms, Structure(
        compartments=sum(name in names for name in DISPOSITION_PARAMETERS) // 2,
        oral="KA" in names,
        dose_parameters=frozenset(names) & frozenset(DOSE_PARAMETERS),
        random=frozenset(n for n, i in zip(names, whole.results, strict=True) if i in random),
        names=names,
        program=residual,
    )


def _touched_by_etas(program: Program) -> set[int]:
    touched: set[int] = set()
    for position, step in enumerate(program.steps):
        if step.operation == "multiplier" or touched.intersection(step.operands):
            touched.add(position)
    return touched


def _cut(whole: Program, random: set[int]) -> tuple[Program, Program]:
    """Each use of an eta-free step is its own term, so that sharing one changes no structure."""
    steps = list(whole.steps)

    def use(position: int) -> int:
        if position in random:
            return position
        steps.append(Step("term", key=position))
        return len(steps) - 1

    for position in random:
        steps[position] = steps[position]._replace(
            operands=tuple(map(use, steps[position].operands))
        )
    residual = Program.needed_for(steps, [use(position) for position in whole.results])
    return _number_terms(whole, residual)


def _number_terms(whole: Program, residual: Program) -> tuple[Program, Program]:
    sources: list[int] = []
    steps = list(residual.steps)
    for position, step in enumerate(steps):
        if step.operation == "term":
            steps[position] = Step("term", key=len(sources))
            sources.append(step.key)
    return Program.needed_for(whole.steps, sources), Program(tuple(steps), residual.results)
