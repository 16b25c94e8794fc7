"""What a spreadsheet shows in a cell is what is read, or else the cell is refused."""

import zipfile
from datetime import date, time

import pytest
from openpyxl import Workbook
from openpyxl.utils.datetime import CALENDAR_MAC_1904

HEADER = ["ID", "TIME", "AMT", "RATE", "DV"]
LEVEL = [1, 1, None, None, 4.8]


@pytest.fixture
def book(tmp_path):
    """Save rows as a workbook. `xml` replaces text in it, to store what other programs do."""

    def book(*rows, merged=(), formats=(), xml=(), epoch=None, name="book.xlsx"):
        workbook, path = Workbook(), tmp_path / name
        workbook.epoch = epoch or workbook.epoch
        for row in rows:
            workbook.active.append(row)
        for cells in merged:
            workbook.active.merge_cells(cells)
        for cell, shown in dict(formats).items():
            workbook.active[cell].number_format = shown
        workbook.save(path)
        with zipfile.ZipFile(path) as package:
            parts = {name: package.read(name).decode() for name in package.namelist()}
        with zipfile.ZipFile(path, "w") as package:
            for name, text in parts.items():
                for old, new in dict(xml).items():
                    text = (
                        text.replace("<v></v>", "<v />").replace("<v/>", "<v />").replace(old, new)
                    )
                package.writestr(name, text)
        return path

    return book


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "#REF!"])
@pytest.mark.parametrize("column", range(4))
def test_an_error_in_a_dose_is_refused_as_in_a_csv(book, refusal, error, column):
    dose = [1, 0, 500, 250, ""]
    dose[column] = error
    text = "\n".join(",".join(map(str, row)) for row in (HEADER, dose))
    for source in (book(HEADER, dose, LEVEL), text):
        assert f'{HEADER[column]}: "{error}" is not a number' in refusal(source)


@pytest.mark.parametrize(("name", "row"), [("ROUTE", 2), ("MDV", 3), ("CENS", 3)])
def test_a_failed_lookup_is_not_taken_for_the_default(book, refusal, name, row):
    path = book([*HEADER, name], [1, 0, 500, 250, None, "#N/A"], [*LEVEL, "#N/A"])
    assert f'has 1 problem\n  row {row}, ID 1, {name}: "#N/A"' in refusal(path)


def test_an_error_listed_as_missing_is_an_empty_cell(book, events):
    assert events(book(HEADER, [1, 0, 500, "#DIV/0!"]), missing="#DIV/0!")["rate"].tolist() == [0]


def test_errors_where_no_value_is_needed_are_passed_over(book, read):
    rows = [1, 0, 500, 250, "#N/A", "#N/A"], [1, 1, "#N/A", "#N/A", 4.8, 70], [None] * 3 + ["#NUM!"]
    cohort, account = read(book([*HEADER, "WT"], *rows))
    assert cohort.events["rate"].tolist() == [250, 0]
    assert account.rows_left_out == {"blank row": 1}


@pytest.mark.parametrize("result", ["#VALUE!", "=1+1"])
def test_a_hospital_result_that_is_an_error_is_not_taken_for_a_remark(book, refusal, result):
    doses = book(["ID", "TIME", "AMT", "DUR"], [1, 0, 500, 1], name="doses.xlsx")
    levels = book(["ID", "TIME", "DV"], [1, 2, 9], [1, 4, result], name="levels.xlsx")
    assert "levels.xlsx, row 3, ID 1, DV: " in refusal({"doses": doses, "levels": levels})


@pytest.mark.parametrize("stored", ["<v />", "", "<v>0</v>"])
def test_a_formula_that_was_never_calculated_is_refused(book, refusal, stored):
    path = book(HEADER, [1, 0, 500, "=C2/2"], LEVEL, xml={"<v />": stored})
    assert "row 2, ID 1, RATE: the formula has never been calculated" in refusal(path)


@pytest.mark.parametrize(
    ("xml", "rate"),
    [
        ({"<v />": "<v>250</v>"}, 250),
        ({"<v />": "<v>0</v>", 'fullCalcOnLoad="1"': ""}, 0),
        ({'r="D2"': 'r="D2" t="str"'}, 0),
    ],
)
def test_a_calculated_formula_is_its_value(book, events, xml, rate):
    assert events(book(HEADER, [1, 0, 500, "=C2/2"], LEVEL, xml=xml))["rate"][0] == rate


def test_a_merged_cell_holds_for_each_of_its_rows(book, events):
    rows = ["Ward 4"], HEADER, [1, 0, 500, 250], [None, 12], [None, 13, None, None, 8]
    table = events(book(*rows, merged=["A1:E1", "A3:A5", "C3:C4", "D3:D4"]))
    assert table[["amt", "rate"]].values.tolist() == [[500, 250], [500, 250], [0, 0]]


@pytest.mark.parametrize(("cells", "name"), [("C2:C3", "AMT"), ("E3:E4", "DV")])
def test_merging_never_makes_up_a_dose_or_a_level(book, refusal, events, cells, name):
    rows = HEADER, [1, 0, 500], LEVEL, [1, 12, 500]
    assert f"{name}: the cell is merged with the one above" in refusal(book(*rows, merged=[cells]))
    assert events(book(*rows))["evid"].tolist() == [1, 0, 1]


@pytest.mark.parametrize("cells", [["BLQ"], [None, 70]])
def test_a_merged_amount_gives_no_dose_to_another_record(book, refusal, events, cells):
    rows = ["ID", "TIME", "AMT", "DV", "WT"], [1, 0, 500], [1, 1, None, *cells]
    assert "Unmerge it" in refusal(book(*rows, merged=["C2:C3"]), lloq=1)
    assert events(book(*rows), lloq=1)["amt"].tolist() == [500, 0]


def test_a_heading_may_be_merged_over_the_row_of_units(book, events):
    path = book(HEADER, [None, "min", "g", "g/h"], [1, 30, 1, 2], merged=["A1:A2", "E1:E2"])
    assert events(path)[["time", "amt", "rate"]].values.tolist() == [[0.5, 1000, 2000]]


@pytest.mark.parametrize("epoch", [None, CALENDAR_MAC_1904])
def test_a_whole_day_shown_as_a_time_is_24_hours(book, events, epoch):
    day = date(2024, 3, 9)
    rows = ["ID", "DATE", "TIME", "AMT", "II", "ADDL", "DV"], [1, day, time(8), 500, 1.5, 1]
    shown = {"C3": "hh:mm", "E2": "hh:mm"}
    table = events(book(*rows, [1, day, 1, None, None, None, 2], formats=shown, epoch=epoch))
    assert table[["time", "ii"]].values.tolist() == [[0, 36], [16, 0]]


def test_one_of_several_sheets_is_chosen_in_the_mapping(refusal, events, tmp_path):
    workbook, path = Workbook(), tmp_path / "book.xlsx"
    for amount in (100, 200):
        sheet = workbook.create_sheet(f"Site {amount}")
        sheet.append(HEADER)
        sheet.append([1, 0, amount])
    workbook.save(path)
    assert 'choose with sheet = "Site 100"' in refusal(path)
    assert "It has Sheet, Site 100, Site 200" in refusal(path, sheet="Site")
    assert events(path, sheet="site 200")["amt"].tolist() == [200]


@pytest.mark.parametrize("hidden", ['table:number-rows-spanned="2"', 'calcext:value-type="error"'])
def test_an_ods_sheet_is_read_unless_it_hides_something(book, refusal, events, tmp_path, hidden):
    def saved(attribute):
        cell = f'<table:table-cell office:value-type="string" {attribute}>'
        cell += "<text:p>{}</text:p></table:table-cell>"
        rows = ("".join(map(cell.format, row)) for row in (HEADER, [1, 0, 500, 250, "."]))
        body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
        with zipfile.ZipFile(tmp_path / "book.ods", "w") as package:
            package.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            package.writestr("META-INF/manifest.xml", "<manifest/>")
            package.writestr("content.xml", f'<table:table table:name="A">{body}</table:table>')
        return tmp_path / "book.ods"

    assert events(saved(""))["rate"].tolist() == [250]
    assert "Save it as xlsx" in refusal(saved(hidden))
    merged = book(HEADER, [1, 0, 500, 250], [None, 12, 500], merged=["A2:A3", "D2:D3"])
    assert events(merged)["rate"].tolist() == [250, 250]


def test_a_workbook_with_damaged_xml_is_read_once_it_is_saved_again(book, refusal, events):
    calculated = {"<v />": "<v>250</v>"}
    damaged = calculated | {"</worksheet>": "<undeclared:tag/></worksheet>"}
    rows = HEADER, [1, 0, 500, "=C2/2"]
    assert "Save it again as xlsx" in refusal(book(*rows, xml=damaged))
    assert events(book(*rows, xml=calculated))["rate"].tolist() == [250]
