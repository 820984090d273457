"""Maps the state that a model's layers declared to the sections of a slot file, and their types."""

from headrace.formats.slot_file import SlotSchema
from headrace.formats.types import Type
from headrace.handoff.layout import SlotLayout
from headrace.handoff.rows import QUANTIZED, head_size, row_bytes, width
from headrace.layers.attention.kv_cache import MIN_HADAMARD_SIZE
from headrace.layers.loader import WeightLoader
from headrace.layers.weights import SlotRecord

WINDOW_SLACK = 32  # KV entries saved beyond a window, so that a later prompt may diverge near the end
MROPE_SECTIONS = "rope.dimension_sections"

CacheRecords = tuple[list[SlotRecord], list[SlotRecord]]  # keys and values


class Sections:
    def __init__(self, loader: WeightLoader) -> None:
        self.records, self._options = loader.records, loader.options

        def select(*roles: str, window: bool = False) -> list[SlotRecord]:
            return [each for each in self.records if each.role in roles and bool(each.window) == window]

        self.caches = [(select("keys", "latents"), select("values"))]  # in the file even with no layers
        self.window = max(each.window for each in self.records)
        self.windows = [(select("keys", window=True), select("values", window=True))] if self.window else []
        self.caches += self.windows
        self.recurrent = select("history") + select("matrices")
        kinds, plain_arrays = loader.compressions, len(self.recurrent)
        self.entries, unfinished = (
            [each for kind in kinds for each in select(role) if each.compression == kind]
            for role in ("entries", "unfinished")
        )
        self.recurrent += unfinished  # which llama.cpp cannot rewind either
        self.limited_rewind = bool(self.window or self.recurrent)  # it cannot go back to just any token

        axes, draft_layers = (
            f"{loader.architecture}.{MROPE_SECTIONS}",
            loader.count("nextn_predict_layers", 0),
        )
        mrope = loader.has_key(MROPE_SECTIONS) and bool(loader.file.metadata.numbers(axes)[:2].all())
        self.schema = SlotSchema(
            caches=len(self.caches),
            values=not (select("latents") or kinds),
            mrope=mrope or loader.has_key("ple.layers"),
            recurrent_arrays=plain_arrays,
            layers=loader.count("block_count") - (0 if kinds else draft_layers),
            draft_layers=draft_layers,
            untyped=tuple(index for index, each in enumerate(self.recurrent) if each.appended),
            empty_arrays=0 if select("matrices") else len(select("history")),
            compressors=tuple(
                (kind, tuple(each.layer or 0 for each in self.entries if each.compression == kind))
                for kind in kinds
            ),
        )
        if index := select("index"):  # its KV entries have extra positions only for n-grams
            self.caches.append((index, []))
            indexer = self.schema._replace(
                values=bool(index[0].unused_values), mrope=loader.has_key("ple.layers")
            )
            self.schema = self.schema._replace(indexer=indexer)

    def native_layout(self, version: int) -> SlotLayout:
        """Returns that of a llama-server with the engine's cache types, and otherwise its defaults."""
        keys, values = self._options.cache_type_k, self._options.cache_type_v
        return SlotLayout(version, Type[keys.upper()], Type[values.upper()])

    def rotations(
        self, keys: list[SlotRecord], values: list[SlotRecord], layout: SlotLayout
    ) -> tuple[int, int]:
        """Returns the rotations that a cache's header states. llama.cpp goes by the first layer's heads."""
        if keys and keys[0].rotated == "always":
            return entry_rotation(keys[0], layout), 0
        if not (keys and layout.rotated):
            return 0, 0
        first = next(each for each in self.records if each.role == keys[0].role)
        size = head_size(keys[0])
        if head_size(first) % MIN_HADAMARD_SIZE:
            return 0, 0
        has_values = bool(values or keys[0].unused_values)
        quantized = layout.keys in QUANTIZED, layout.values in QUANTIZED and has_values
        return (size & -size) * quantized[0], MIN_HADAMARD_SIZE * quantized[1]

    def nbytes(self, tokens: int, layout: SlotLayout) -> int:
        """The size of a file's arrays."""
        return sum(
            len(saved_positions(each, tokens))
            * (row_bytes(each, stored_type(each, layout)) + unused_bytes(each, layout))
            for each in self.records
        )


def stored_type(record: SlotRecord, layout: SlotLayout) -> Type:
    types = dict.fromkeys(("keys", "latents", "index", "entries"), layout.keys) | {"values": layout.values}
    return types.get(record.role, Type.F32)


def unused_bytes(record: SlotRecord, layout: SlotLayout) -> int:
    return record.unused_values // layout.values.block_values * layout.values.block_bytes


def applied_rotation(record: SlotRecord, stated: int) -> int:
    """Some caches state a rotation in their header, but do not apply it."""
    return 0 if record.rotated == "never" else stated


def entry_rotation(record: SlotRecord, layout: SlotLayout) -> int:
    """Derives a rotation from the row width, since the file states none for compressed entries."""
    size = width(record)
    rotated = record.rotated == "always" or (layout.rotated and layout.keys in QUANTIZED)
    return size & -size if rotated and size % MIN_HADAMARD_SIZE == 0 else 0


def saved_positions(record: SlotRecord, tokens: int, min_length: int = 0) -> range:
    """Returns the positions or blocks that get a row, for a state that can rewind to `min_length`.

    A window is saved whole even if it is chunked, or llama-server would start over.
    """
    if record.role in ("history", "matrices"):
        return range(tokens)[-1:]
    if kind := record.compression:
        return range(tokens // kind.block) if record.role == "entries" else range(tokens)[-kind.window :]
    first = max(min_length, tokens - WINDOW_SLACK) + 1 - record.window if record.window else 0
    return range(max(0, first), tokens)


def rewind_limit(record: SlotRecord, rows: int, tokens: int) -> int:
    """The shortest length that the last `rows` can rewind to. Above `tokens`, rows are missing."""
    if record.role in ("history", "matrices", "entries", "unfinished"):
        return tokens
    first = tokens - (min(rows, record.state.shape[0]) if record.state.slack else rows)
    if first and record.chunked and record.window:
        return first + -first % record.window
    return first and first + (record.window or tokens + 1) - 1
