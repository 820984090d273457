"""Where a slot file puts the records that a model's blocks declared, and in what form."""

from headrace.formats.slot_file import SlotSchema
from headrace.formats.types import Type
from headrace.handoff.layout import Layout
from headrace.handoff.rows import row_bytes, width
from headrace.layers.attention.kv_cache import MIN_HADAMARD_SIZE
from headrace.layers.loader import WeightLoader
from headrace.layers.weights import SlotRecord

SPARE_CELLS = 32  # beyond a window, so that a later prompt may part from this one a little before its end
IMAGE_AXES = "rope.dimension_sections"

CacheRecords = tuple[list[SlotRecord], list[SlotRecord]]  # keys and values


class Sections:
    def __init__(self, loader: WeightLoader) -> None:
        self.records, self._options = loader.records, loader.options

        def having(*roles: str, window: bool = False) -> list[SlotRecord]:
            return [each for each in self.records if each.role in roles and bool(each.window) == window]

        self.caches = [(having("keys", "latents"), having("values"))]  # in the file even with no layers
        self.window = max(each.window for each in self.records)
        self.windows = [(having("keys", window=True), having("values", window=True))] if self.window else []
        self.caches += self.windows
        self.recurrent = having("history") + having("matrices")
        kinds, plain_arrays = loader.compressions, len(self.recurrent)
        self.entries, unfinished = (
            [each for kind in kinds for each in having(role) if each.compression == kind]
            for role in ("entries", "unfinished")
        )
        self.recurrent += unfinished  # which llama.cpp cannot rewind either
        self.forgets = bool(self.window or self.recurrent)  # so its state cannot go back to just any token

        axes, drafting = f"{loader.architecture}.{IMAGE_AXES}", loader.count("nextn_predict_layers", 0)
        mrope = loader.has_key(IMAGE_AXES) and bool(loader.file.metadata.numbers(axes)[:2].all())
        self.outline = SlotSchema(
            caches=len(self.caches),
            values=not (having("latents") or kinds),
            mrope=mrope or loader.has_key("ple.layers"),
            recurrent_arrays=plain_arrays,
            layers=loader.count("block_count") - (0 if kinds else drafting),
            draft_layers=drafting,
            untyped=tuple(index for index, each in enumerate(self.recurrent) if each.appended),
            compressors=tuple(
                (kind, tuple(each.layer or 0 for each in self.entries if each.compression == kind))
                for kind in kinds
            ),
        )
        if index := having("index"):  # its cells say more only for the sake of n-grams
            self.caches.append((index, []))
            own = self.outline._replace(values=False, mrope=loader.has_key("ple.layers"))
            self.outline = self.outline._replace(indexer=own)

    def native_layout(self, version: int) -> Layout:
        """That of a llama-server with the engine's cache types, and otherwise its defaults."""
        keys, values = self._options.quantized_keys, self._options.quantized_values
        return Layout(version, Type.Q8_0 if keys else Type.F16, Type.Q8_0 if values else Type.F16)

    def rotations(self, keys: list[SlotRecord], values: list[SlotRecord], layout: Layout) -> tuple[int, int]:
        """What a cache states. For all of them, llama.cpp goes by the heads of the model's first layer."""
        if keys and keys[0].rotated == "always":
            return entry_rotation(keys[0], layout), 0
        if not (keys and layout.rotated):
            return 0, 0
        first, size = (
            next(each for each in self.records if each.role == keys[0].role),
            keys[0].state.shape[-1],
        )
        if first.state.shape[-1] % MIN_HADAMARD_SIZE:
            return 0, 0
        quantised = layout.keys is Type.Q8_0, layout.values is Type.Q8_0 and bool(values)
        return (size & -size) * quantised[0], MIN_HADAMARD_SIZE * quantised[1]

    def size(self, tokens: int, layout: Layout) -> int:
        """Of the arrays in a file, in bytes."""
        return sum(
            len(saved(each, tokens)) * row_bytes(each, stored_type(each, layout)) for each in self.records
        )


def stored_type(record: SlotRecord, layout: Layout) -> Type:
    types = dict.fromkeys(("keys", "latents", "index", "entries"), layout.keys) | {"values": layout.values}
    return types.get(record.role, Type.F32)


def applied_rotation(record: SlotRecord, stated: int) -> int:
    """Some caches state one like any other, but do not use it."""
    return 0 if record.rotated == "never" else stated


def entry_rotation(record: SlotRecord, layout: Layout) -> int:
    """What its own rows call for. The file does not state that of entries."""
    size = width(record)
    rotated = record.rotated == "always" or (layout.rotated and layout.keys is Type.Q8_0)
    return size & -size if rotated and size % MIN_HADAMARD_SIZE == 0 else 0


def saved(record: SlotRecord, tokens: int, earliest: int = 0) -> range:
    """The positions, or the blocks, that get a row, of a state that can go back to `earliest` tokens.

    A window is saved whole even if it is chunked, or llama-server would start again.
    """
    if record.role in ("history", "matrices"):
        return range(tokens)[-1:]
    if kind := record.compression:
        return range(tokens // kind.block) if record.role == "entries" else range(tokens)[-kind.window :]
    first = max(earliest, tokens - SPARE_CELLS) + 1 - record.window if record.window else 0
    return range(max(0, first), tokens)


def reach(record: SlotRecord, rows: int, tokens: int) -> int:
    """The fewest tokens that a state with only the last `rows` can go back to: above `tokens`, none."""
    if record.role in ("history", "matrices", "entries", "unfinished"):
        return tokens
    first = tokens - (min(rows, record.state.shape[0]) if record.state.slack else rows)
    if first and record.chunked and record.window:
        return first + -first % record.window
    return first and first + (record.window or tokens + 1) - 1
