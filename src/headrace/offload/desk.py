"""All that the lane's native code reads and writes, for one model."""

import mmap
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np
import torch

from headrace.formats.gguf import StoredTensor
from headrace.kernels.cpu.activations import ACTIVATIONS
from headrace.kernels.cpu.experts import inward
from headrace.kernels.cpu.native import multiply
from headrace.kernels.cpu.records import TILE, Network, Product, piece_rows
from headrace.kernels.cpu.rounding import Rounding, round_row
from headrace.kernels.mailbox import HEADER_WORDS, NOTE_WORDS, Mailbox
from headrace.kernels.quant import DECODERS
from headrace.layers.basic import Linear
from headrace.layers.experts import Experts
from headrace.layers.weights import Vector
from headrace.models.model import Model
from headrace.offload.pinning import Pinner
from headrace.planner.memory import MemoryPlan
from headrace.planner.prices import within_reach


def can_compute(experts: Experts, first_in_ram: int) -> bool:
    """Routed and quantised ones, of which RAM holds more than a token chooses."""
    quantised = all(weight.layout.type in DECODERS for weight in experts.matrices)
    return quantised and experts.chosen < experts.count - first_in_ram and experts.activation in ACTIVATIONS


def most_tokens(plan: MemoryPlan) -> int:
    """Of a pass that may wait for its routers, padding included."""
    lengths, banks = range(1, plan.longest_pass + 1), plan.footprint.banks
    return plan.for_pass(bisect_left(lengths, True, key=lambda n: not within_reach(banks, n))).tokens


def desk_bytes(model: Model, plan: MemoryPlan) -> int:
    """The RAM that a `Desk` comes to use, but for a little."""
    routed = [layer.experts for layer in model.layers if can_compute(layer.experts, 0)]
    each = max((4 * e.width + e.chosen * (4 * e.width + 10 * e.hidden) for e in routed), default=0)
    return most_tokens(plan) * each if each and plan.streams else 0


class Desk:
    """For letters of up to so many `tokens`. It keeps alive all the memory whose address it gives out."""

    def __init__(
        self,
        layers: Mapping[int, Experts],
        first_in_ram: Sequence[int],
        tokens: int,
        device: torch.device,
        pinner: Pinner,
        addresses: Callable[[StoredTensor, int], np.ndarray],
    ) -> None:
        """`addresses` gives the table of where a tensor's experts are in RAM. Raises `PinError`."""
        self._addresses = addresses
        self.expert_bytes = fmean(sum(w.layout.nbytes for w in e.matrices) for e in layers.values())
        self.layers, self.first_in_ram, self.tokens = layers, first_in_ram, tokens
        self.turns = torch.arange(len(first_in_ram), device=device)
        self._kept: list[np.ndarray] = []
        sizes = np.array([(e.count, e.chosen, e.width, e.hidden) for e in layers.values()])
        count, chosen, width, hidden = sizes.max(0).tolist()
        pairs, self._stride = tokens * chosen, 1 + tokens

        words = pairs * width, tokens * width, 2 * pairs, 2 * HEADER_WORDS
        answers, inputs, experts, header = pinner.zeros(torch.float32, *words)
        self.box = Mailbox(
            header=header.view(torch.int64),
            experts=experts.view(torch.int64),
            inputs=inputs,
            answers=answers,
            notes=torch.zeros(NOTE_WORDS, dtype=torch.int64, device=device),
            taken=torch.zeros(count, dtype=torch.int32, device=device),
            away=torch.zeros(pairs, dtype=torch.int32, device=device),
        )
        self._jobs, self._members = self._room(8 * count), self._room(8 * count * self._stride)
        self._gates, self._hidden = self._room(4 * pairs * hidden), self._room(4 * pairs * hidden)
        self._rounded_inputs = self._room(tokens * Rounding.of(width, 1).nbytes(width))
        self._rounded_hidden = self._room(pairs * Rounding.of(hidden, 1).nbytes(hidden))
        networks = [
            self._network(layers[index]) if index in layers else 0 for index in range(max(layers) + 1)
        ]
        self._networks = self._words(networks)

    def address_for(self, header: np.ndarray) -> int:
        """The argument with which `attend` answers the letters of that header."""
        return self._words([self._keep(header), self.box.experts.data_ptr(), self._networks])

    def _network(self, experts: Experts) -> int:
        def product(linear: Linear, inputs: int, rounded: int, sharing: int, outputs: int) -> int:
            weight, layout = linear.weight, linear.weight.layout
            rounding = Rounding.of(layout.width, 1)
            kernels = [multiply(layout.type, rounding, tokens).address for tokens in range(1, TILE + 1)]
            return self._words(
                Product(
                    self._words(kernels),
                    self._keep(self._addresses(weight.tensor, experts.count)),
                    weight.first_row, layout.row_bytes, layout.rows, layout.width,
                    self._floats(linear.scale), self._floats(linear.bias),
                    round_row(rounding).address, inputs, rounded, rounding.nbytes(layout.width), sharing,
                    outputs, piece_rows(layout),
                )
            )  # fmt: skip

        *gates, up, down = experts.projections
        x = self.box.inputs.data_ptr(), self._rounded_inputs, experts.chosen
        return self._words(
            Network(
                product(gates[0] if gates else up, *x, self._gates),
                product(up, *x, self._hidden),
                product(down, self._hidden, self._rounded_hidden, 1, self.box.answers.data_ptr()),
                inward(experts.activation).address, experts.count, experts.chosen,
                self._jobs, self._members, self._stride,
            )
        )  # fmt: skip

    def _room(self, nbytes: int) -> int:
        """Whole pages of zeros, which take no memory until they are used."""
        return self._keep(np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8))

    def _words(self, words: Sequence[int]) -> int:
        return self._keep(np.array(words, np.int64))

    def _floats(self, vector: Vector | None) -> int:
        return self._keep(np.array(vector.read(), np.float32)) if vector else 0

    def _keep(self, array: np.ndarray) -> int:
        self._kept.append(array)
        return int(array.ctypes.data)
