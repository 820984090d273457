"""What the names and sizes of GGUF files say: which are shards, which are models, and of which quant."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePosixPath

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_QUANT = re.compile(r"(?<![^-./_])(?:UD-)?(?:[IT]?Q\d|B?F16|F32|(?:MX|NV)FP4)\w*", re.IGNORECASE)

_DRAFT = r"(?:mtp|eagle3|dflash\d*|dspark|drafts?)"
# Vision projectors, and drafts by their prefix or their folder.
_COMPANION = re.compile(rf"mmproj|(?:^|/){_DRAFT}(?:/|-[^/]*$)", re.IGNORECASE)
# Elsewhere in a name, such a word may also mark a whole model that includes its draft head.
_DRAFT_WORD = re.compile(rf"[-._]{_DRAFT}[-._]", re.IGNORECASE)

DRAFT_RATIO = 10  # a whole model is over a tenth of its largest quant: IQ1_S has 1.6 bits, and BF16 16
SAME_QUANT_RATIO = 4  # two builds of one quant differ by much less than this


def shard_names(name: str) -> list[str]:
    """Returns the names of all the shards in the set that `name` belongs to, in order."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}-{n:05}-of-{match['count']}.gguf" for n in range(1, int(match["count"]) + 1)]


def quant_of(name: str) -> str | None:
    quants: list[str] = _QUANT.findall(name)
    return quants[-1] if quants else None


def is_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def model_stem(name: str) -> str:
    """What the names of a model's quants, shards and vision projector have in common."""
    plain = _QUANT.sub("", re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name)).lower()
    return re.sub(r"mmproj|model|[\W_]", "", plain)


class GgufIndex:
    """The GGUFs among files of the given sizes, each under the name of its first shard."""

    def __init__(self, files: Mapping[str, int]) -> None:
        self.sizes: Counter[str] = Counter()
        for name, size in files.items():
            if name.endswith(".gguf"):
                self.sizes[shard_names(name)[0]] += size
        self.models = sorted(name for name in self.sizes if not self._is_companion(name))

    def named(self, name: str) -> str | None:
        """Finds a file by its whole name, with or without its folder. It need not be a model."""
        first = shard_names(name)[0].lower()
        found = (file for file in self.sizes if f"/{file.lower()}".endswith(f"/{first}"))
        return min(found, key=len, default=None)

    def find(self, tag: str) -> str | None:
        """Finds a file by its name, or a model by a word of it: F16 is not BF16, nor Q4_K Q4_K_M."""
        word = re.compile(rf"(?<![^-./_]){re.escape(tag)}(?![^-.])", re.IGNORECASE)
        matches = list(filter(word.search, self.models))
        largest = max((self.sizes[name] for name in matches), default=0)
        whole = (name for name in matches if self.sizes[name] * SAME_QUANT_RATIO >= largest)
        # The shortest name is the plain one: Q8_0 before Q8_0-imat, IQ1_S before UD-IQ1_S.
        plainest = min(whole, key=lambda name: (bool(_DRAFT_WORD.search(name)), len(name)), default=None)
        return self.named(tag) or plainest

    def find_prefix(self, tag: str) -> str | None:
        """Finds the model of the only quant that begins with `tag`, as MXFP4_MOE does with MXFP4."""
        longer = re.compile(rf"(?<![^-./_]){re.escape(tag)}_\w+", re.IGNORECASE)
        quants = {quant.upper() for name in self.models for quant in longer.findall(name)}
        return self.find(*quants) if len(quants) == 1 else None

    def projectors_for(self, model: str, *, one_model: bool = False) -> list[str]:
        """The vision projectors whose names say that they are this model's, the best first.

        One with no name of its own counts only if all the models here are quants of `one_model`.
        """
        stems = {name: model_stem(PurePosixPath(name).name) for name in (model, *self.sizes)}
        others = {stems[name] for name in self.models} - {stems[model]}
        alone = one_model or not others
        projectors = (name for name in self.sizes if is_projector(name) and "/" not in name)
        own = [name for name in projectors if (stems[name] in stems[model] if stems[name] else alone)]
        own = [name for name in own if not stems[name] or stems[name] not in others]
        return sorted(own, key=lambda name: (-len(stems[name]), "f16" not in name.lower(), name))

    def _is_companion(self, name: str) -> bool:
        is_imatrix = "imatrix" in PurePosixPath(name).name.lower() and not quant_of(name)
        is_draft = _DRAFT_WORD.search(name) and self.sizes[name] * DRAFT_RATIO < max(self.sizes.values())
        return bool(_COMPANION.search(name) or is_imatrix or is_draft)
