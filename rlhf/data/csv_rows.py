"""Rows from CSV and TSV files, one at a time. Every cell stays text."""

import csv
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from rlhf.data.columns import KnownColumns, plain_name
from rlhf.data.encodings import TextFile
from rlhf.data.text_formats import MAX_ROW_CHARACTERS, TOO_LONG, Records

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # not a character, so that it splits no text
_HEADER_WITHIN_LINES = 30


@dataclass(frozen=True)
class _Header:
    """One line, split at one delimiter, as the names of the columns."""

    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> set[str]:
        return {plain_name(cell) for cell in self.cells} - {""}

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each delimiter. If not, a space in a cell is part of its text."""
        return len(self.cells) > 1 and all(cell != cell.lstrip() for cell in self.cells[1:])


def read_delimited(file: TextFile, columns: KnownColumns) -> Records:
    """Read the rows below the header. Blank rows and repeats of the header are left out."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    header = _find_header(file, columns)
    if header is None:
        return
    if _is_one_row_a_line(file, header, columns):
        rows = _split_lines(file, header)
    else:
        rows = _parse_quoted(file, header)

    _, names = next(rows)
    plain_names = [plain_name(name) for name in names if name.strip()]
    if len(set(plain_names)) < len(plain_names):
        repeated = max(plain_names, key=plain_names.count)
        raise file.fault(header.line, f"two columns are called {repeated}. Rename one.")
    # A spreadsheet leaves unnamed empty columns at the end, and an index in an unnamed first one.
    width = max(number for number, name in enumerate(names, 1) if name.strip())
    is_padded = header.is_padded

    for line, cells in rows:
        if cells == names or not "".join(cells).strip():
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            cause = f"the row has {len(cells)} cells, and the header names {width}."
            raise file.fault(line, f"{cause} {_quoting_advice(header)}")
        if is_padded:
            cells = [cell.strip() for cell in cells]
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()}


def _lines(file: TextFile, first: int = 1) -> Iterator[str]:
    """Yield the lines from number `first` on, without a byte-order mark."""
    with file.open() as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise file.fault(number, TOO_LONG)
            if number >= first:
                yield line.removeprefix("\ufeff") if number == 1 else line


def _find_header(file: TextFile, columns: KnownColumns) -> _Header | None:
    """Return the first line that names the prompt column, or else the first that is not blank."""
    delimiters = "\t" + _DELIMITERS if ".tsv" in file.path.name.lower() else _DELIMITERS
    top = itertools.islice(_lines(file), _HEADER_WITHIN_LINES)
    headers = [_as_header(number, line, delimiters, columns) for number, line in enumerate(top, 1)]
    naming_prompt = [header for header in headers if header.names & columns.prompts]
    if not naming_prompt:
        return next((header for header in headers if header.names), None)

    first, *later = naming_prompt
    if len(first.names) == 1:
        # A lone word such as "Question" is a title if the real header repeats it.
        for header in later:
            if not first.names < header.names:
                continue
            if len(header.names & columns.spellings.keys()) > 1:
                logger.info("%s: line %d is taken as the header.", file.path, header.line)
                return header
            if header.delimiter == delimiters[0] and len(first.cells) == 1:
                raise file.fault(
                    header.line,
                    f"either this or line {first.line} is the header. Remove the title, or "
                    "put this row in quotes.",
                )
    return first


def _as_header(number: int, line: str, delimiters: str, columns: KnownColumns) -> _Header:
    """Split a line at the delimiter that shows the prompt column, or else gives the most cells."""
    splits = []
    for delimiter in delimiters:
        cells = next(csv.reader([line], delimiter=delimiter), [])
        header = _Header(number, delimiter, cells)
        if header.is_padded:
            # Quotes after the padding count, and the padding is kept as the sign of it.
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = _Header(number, delimiter, [" " + cell for cell in cells])
        splits.append(header)
    return max(splits, key=lambda split: (bool(split.names & columns.prompts), len(split.cells)))


def _parse_quoted(file: TextFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and each row, with its line. A quoted cell may span lines."""
    is_one_column = len(header.cells) == 1
    reader = csv.reader(
        _lines(file, header.line),
        delimiter=_NO_DELIMITER if is_one_column else header.delimiter,
        skipinitialspace=header.is_padded,
        strict=True,
    )
    line = header.line
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            raise file.fault(line, TOO_LONG) from None
        cause = str(error).replace(_NO_DELIMITER, "\\n")
        raise file.fault(line, f"{cause}. {_quoting_advice(header)}") from None


def _is_one_row_a_line(file: TextFile, header: _Header, columns: KnownColumns) -> bool:
    """Whether every line is a whole row of tab-separated cells, so that no quote spans lines.

    Many programs write tab-separated files with no quoting at all.
    """
    if header.delimiter != "\t" or len(header.cells) == 1:
        return False
    names = [plain_name(cell) for cell in header.cells]
    prompt_index = next((i for i, name in enumerate(names) if name in columns.prompts), 0)
    rows = (line.split("\t") for line in _lines(file, header.line) if line.strip())
    return all(len(cells) == len(names) and cells[prompt_index].strip() for cells in rows)


def _split_lines(file: TextFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield each line as a row. Its quotes are text unless they enclose whole cells."""
    has_warned = False
    for number, line in enumerate(_lines(file, header.line), header.line):
        cells = line.removesuffix("\n").split("\t")
        try:
            (unquoted,) = csv.reader(
                [line], delimiter="\t", skipinitialspace=header.is_padded, strict=True
            )
        except csv.Error:
            unquoted = []
        if len(unquoted) == len(cells):
            cells = unquoted
        elif line.strip() and not has_warned:
            has_warned = True
            logger.warning(
                "%s, line %d: a quote does not enclose its cell. Every line has all its columns, "
                "so each is read as a row, and such quotes as text.",
                file.path,
                number,
            )
        yield number, cells


def _quoting_advice(header: _Header) -> str:
    return (
        f"Put a cell in quotes if it holds {header.delimiter!r} or a line break, "
        "and double any quote inside it."
    )
