"""The text that $ABBREVIATED replaces in a stream's code."""

import re
from collections.abc import Collection

from tdmjax.model.nonmem.records import MAX_LINE_LENGTH, Line, Records

_REPLACE = re.compile(
    r"REPLACE\s+(\w+)(?:\s*\(([^()]*)\))?\s*=\s*(?:(\w+)\s*\(([^()]*)\)|([^\s,]+))"
)
# These only tell NM-TRAN what to generate.
_IDLE = re.compile(
    r"(COMRES|COMSAV|DERIV[12]|DES)\s*=\s*[-\w]+|(NO)?(FASTDER|CHECKMU)\b|DECLARE\b.*|PROTECT\b|[\s,]+"
)
_MOST_REPLACED = 500


class Abbreviations:
    """`protects` says whether logarithms and roots are guarded against 0."""

    def __init__(self, records: Records, items: Collection[str]) -> None:
        self._replacements: dict[str, str] = {}
        self.protects = False
        for record in records.named("ABBREVIATED"):
            text, position = record.text.upper(), 0
            while position < len(text):
                found = _REPLACE.match(text, position) or _IDLE.match(text, position)
                line = record.line_at(position)
                if found is None or len(self._replacements) > _MOST_REPLACED:
                    raise line.error(f"{line.quoted} is not supported. Write it out in the code.")
                if found.re is _REPLACE:
                    self._add(found, items, line)
                self.protects |= found[0] == "PROTECT"
                position = found.end()

    def _add(self, found: re.Match[str], items: Collection[str], line: Line) -> None:
        name, labels, array, numbers, text = found.groups()
        if labels is None or numbers is None:
            old = name if labels is None else f"{name}({labels.strip()})"
            self._replacements[old] = text or f"{array}({numbers})"
            return
        labels, numbers = re.findall(r"\w+", labels), _listed(numbers, line)
        item = next((x for x in (labels or [""])[0].split("_") + labels[:1] if x in items), None)
        if len(labels) == len(numbers):
            pairs = zip(labels, numbers, strict=True)
            self._replacements |= {f"{name}({label})": f"{array}({x})" for label, x in pairs}
        elif len(labels) == 1 and item:  # the data item's value chooses among them
            parts = (f"({item}=={i})*{array}({x})" for i, x in enumerate(numbers, 1))
            self._replacements[f"{name}({labels[0]})"] = f"({'+'.join(parts)})"
        else:
            raise line.error("REPLACE needs a number for each label. Write it out in the code.")

    def expanded(self, line: Line) -> Line:
        def replaced(found: re.Match[str]) -> str:
            whole = self._replacements.get(found[0].replace(" ", ""))
            parts = re.split(r"(\w+)", found[0])
            return whole or "".join(self._replacements.get(part, part) for part in parts)

        text = re.sub(r"\b[A-Z]\w*(\s*\(\s*\w+\s*\))?", replaced, line.text)
        if len(text) > 10 * MAX_LINE_LENGTH:
            raise line.error("it is too long once its abbreviations are replaced. Split it.")
        return line._replace(text=text)


def _listed(text: str, line: Line) -> list[int]:
    numbers: list[int] = []
    for part in filter(str.strip, text.split(",")):
        found = re.fullmatch(
            r"\s*(\d{1,3})(?:\s*(?:TO|:)\s*(\d{1,3})(?:\s*BY\s*([1-9]\d?))?)?\s*", part
        )
        if found is None:
            raise line.error(f"{part.strip()[:20]!r} is no number or range. Write 4, or 4 TO 7.")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
    return numbers
