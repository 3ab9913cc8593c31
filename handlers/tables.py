"""Serves table-question-answering."""

from itertools import accumulate
from typing import Any, ClassVar, Literal

from pydantic import Field

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, TooLarge
from tiffin.messages import Request

from ._generation import GenerateParameters
from ._inputs import Given, wrong_shape
from ._intercepted import EachInput, Notes

# TAPAS numbers rows and columns up to _MAX_SIDE, and no model reads more text than _MAX_CHARACTERS.
_MAX_SIDE = 255
_MAX_CHARACTERS = 100_000


class TableParameters(GenerateParameters):
    synonyms: ClassVar = {"question": "query"}

    query: str | list[str] = Field(min_length=1, max_length=10_000)
    sequential: bool = False
    padding: bool | Literal["longest", "max_length", "do_not_pad"] = True
    truncation: bool | Literal["drop_rows_to_fit", "do_not_truncate"] | None = None


class TableQuestionAnswering(EachInput):
    tasks: ClassVar = {
        "table-question-answering": {
            "table": {"City": ["Pune", "Oslo"], "River": ["Mula", "Akerselva"]},
            "query": "Which river runs through Oslo?",
        }
    }
    keys = ("table",)
    parameters = TableParameters

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.pipelines.batching import Batching, text_padding
        from tiffin.engines.pipelines.generation import GenerationBatching
        from tiffin.engines.torch.pretrained import load_pipeline

        self._pipeline = pipeline = load_pipeline(source, source.task)
        self._selects = pipeline.model.config.model_type == "tapas"
        if self._selects:
            self.batching = Batching(pipeline.model, text_padding(pipeline.tokenizer, cropped=("logits",)))
        else:
            self.batching = GenerationBatching(pipeline.model, pipeline.tokenizer)

    def read(self, request: Request) -> tuple[list[Given[Any]], bool]:
        # A single input is put in a list, so that a table is not mistaken for an input object, nor its rows for inputs.
        single = not isinstance(request.inputs, list)
        return self.read_listed(request, [request.inputs] if single else request.inputs, single)

    def answer(self, given: Given[TableParameters], notes: Notes) -> Any:
        import pandas

        parameters, pipeline = given.parameters, self._pipeline
        names, rows = _cells(given.value, f"{given.where}.table")
        sizes = accumulate(sum(map(len, row)) for row in [names, *rows[:_MAX_SIDE]])
        kept = rows[: max(0, sum(size <= _MAX_CHARACTERS for size in sizes) - 1)]
        if not kept or (len(kept) < len(rows) and parameters.truncation in (False, "do_not_truncate")):
            raise TooLarge(f"a table is read up to {_MAX_SIDE} rows and {_MAX_CHARACTERS} characters")
        queries = parameters.query
        if isinstance(queries, list) and (len(queries) > 64 or sum(map(len, queries)) > _MAX_CHARACTERS):
            raise TooLarge(f"a table may have 64 queries of {_MAX_CHARACTERS} characters in all")

        if self._selects:
            self._require_numbered(len(names), len(kept), parameters)

        example = {"table": pandas.DataFrame(kept, columns=names), "query": queries}
        inputs = pipeline.preprocess(example, **parameters.given("truncation"))
        # TAPAS's third token type is the number of the token's row.
        read = int(inputs["token_type_ids"][..., 2].max()) if self._selects else len(kept)
        if not read:
            raise BadInput(
                f"no cell of {given.where}.table is left to read: they are empty, or the query leaves no room"
            )
        notes.truncated, notes.seed = any(map(any, rows[read:])), parameters.seed
        options = {} if self._selects else parameters.generate_options(pipeline.model)
        return pipeline.postprocess(pipeline.forward(inputs, sequential=parameters.sequential, **options))

    def _require_numbered(self, columns: int, rows: int, parameters: TableParameters) -> None:
        """Raises TooLarge past this checkpoint's own limits on columns and rows, which may be lower than TAPAS's."""
        tokenizer = self._pipeline.tokenizer
        if columns >= tokenizer.max_column_id:
            raise TooLarge(f"this model reads at most {tokenizer.max_column_id - 1} columns")
        if rows >= tokenizer.max_row_id and parameters.truncation in (False, "do_not_truncate"):
            raise TooLarge(f"this model reads at most {tokenizer.max_row_id - 1} rows, and truncation is off")


def _cells(table: Any, where: str) -> tuple[list[str], list[list[str]]]:
    """Returns a table's column names and rows, given an object of columns or a list of row objects."""
    if isinstance(table, list) and table and all(isinstance(row, dict) for row in table):
        names = list(dict.fromkeys(name for row in table for name in row))
        table = {name: [row.get(name) for row in table] for name in names[: _MAX_SIDE + 1]}
    columns = table.values() if isinstance(table, dict) else ()
    if not columns or not all(isinstance(cells, list) and cells for cells in columns):
        raise wrong_shape(where, table, "an object with a list of cells for each column")
    if len(table) > _MAX_SIDE:
        raise TooLarge(f"{where} has more than {_MAX_SIDE} columns")
    if len({len(cells) for cells in columns}) > 1:
        raise BadInput(f"the columns of {where} differ in length")
    return list(table), [["" if cell is None else str(cell) for cell in row] for row in zip(*columns, strict=True)]
