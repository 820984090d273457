"""Writing native functions in Python. Arguments are 64-bit counts and addresses, and nothing checks them."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar, cast

from llvmlite import binding as llvm
from llvmlite import ir

BYTE, WORD, INT, SIZE, FLOAT = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()

Record = TypeVar("Record", bound=tuple[Any, ...])


def _operator(instruction: str, *condition: str) -> Callable[["Size", "Size | int"], "Size"]:
    def apply(left: "Size", right: "Size | int") -> "Size":
        return Size(left.code, getattr(left.code, instruction)(*condition, left.value, _plain(right)))

    return apply


@dataclass(frozen=True)
class Size:
    """A count, an address or a condition, whose arithmetic writes instructions instead of happening."""

    code: "Code"
    value: ir.Value

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lt__, __gt__ = _operator("icmp_signed", "<"), _operator("icmp_signed", ">")

    def at_most(self, bound: "Size | int") -> "Size":
        return (self < bound).choose(self, bound)

    def at_least(self, bound: int) -> "Size":
        return (self > bound).choose(self, bound)

    def choose(self, chosen: "Size | int", other: "Size | int") -> "Size":
        """By this condition."""
        return Size(self.code, self.code.select(self.value, _plain(chosen), _plain(other)))

    def in_parts_of(self, size: "Size") -> "Size":
        """How many that makes, the last perhaps smaller."""
        return (self + size - 1) // size

    def to(self, type: ir.Type) -> ir.Value:
        return self.code.inttoptr(self.value, type.as_pointer())

    def load(self, type: ir.Type) -> ir.Value:
        return self.code.load(self.to(type), align=1)

    def store(self, value: ir.Value) -> None:
        self.code.store(value, self.to(value.type), align=1)

    def __getitem__(self, index: "Size | int") -> "Size":
        """Of the 64-bit words at this address."""
        return Size(self.code, (self + index * 8).load(SIZE))

    def __setitem__(self, index: "Size | int", value: "Size | int") -> None:
        (self + index * 8).store(_plain(value))

    def record(self, kind: type[Record]) -> Record:
        """The named tuple of words at this address."""
        fields: Any = kind
        return cast(Record, fields._make(self[index] for index in range(len(fields._fields))))

    def acquire(self, index: int) -> "Size":
        """Read a word, and with it see all that its writer did before."""
        return Size(self.code, self.code.load_atomic((self + index * 8).to(SIZE), "acquire", 8))

    def release(self, index: "Size | int", value: "Size | int") -> None:
        self.code.store_atomic(_plain(value), (self + index * 8).to(SIZE), "release", 8)

    def increase(self, index: "Size | int", step: "Size | int") -> "Size":
        """Atomically. Gives what the word held before."""
        place = (self + index * 8).to(SIZE)
        return Size(self.code, self.code.atomic_rmw("add", place, _plain(step), "acq_rel"))


@dataclass(frozen=True)
class Ints:
    """The 32-bit integers at an address."""

    address: Size

    def __getitem__(self, index: Size | int) -> Size:
        code = self.address.code
        return Size(code, code.sext((self.address + index * 4).load(INT), SIZE))

    def __setitem__(self, index: Size | int, value: Size | int) -> None:
        (self.address + index * 4).store(self.address.code.trunc(_plain(value), INT))


class Code(ir.IRBuilder):  # type: ignore[misc]
    """The body of a function."""

    def variable(self, first: ir.Value) -> ir.Value:
        with self.goto_entry_block():
            place = self.alloca(first.type)
        self.store(first, place)
        return place

    def words(self, count: int) -> Size:
        """The address of so many on the stack, which start as zeros."""
        return Size(self, self.ptrtoint(self.variable(ir.ArrayType(SIZE, count)(None)), SIZE))

    def when(self, condition: Size) -> AbstractContextManager[None]:
        return self.if_then(condition.value)  # type: ignore[no-any-return]

    @contextmanager
    def as_long_as(self, condition: Callable[[], Size]) -> Iterator[None]:
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition().value, body, after)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(after)

    @contextmanager
    def loop(self, stop: Size, step: int = 1) -> Iterator[Size]:
        """for index in range(0, stop, step)"""
        counter = self.variable(SIZE(0))
        with self.as_long_as(lambda: Size(self, self.load(counter)) < stop):
            yield (index := Size(self, self.load(counter)))
            self.store((index + step).value, counter)

    def run(self, function: Size | int, *arguments: Size | int) -> Size:
        """Call the function at that address."""
        target = self.inttoptr(_plain(function), _signature(len(arguments)).as_pointer())
        return Size(self, self.call(target, list(map(_plain, arguments))))

    def borrow(self, name: str, result: ir.Type, *arguments: ir.Value, **options: Any) -> ir.Value:
        """Call a function of LLVM's or of the C library's."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments, **options)


class Native:
    """A function, compiled for this processor. Python lets go of its lock during a call."""

    def __init__(self, write: Callable[..., Size | None], *settings: object) -> None:
        """`write` takes the settings, the body and the arguments, and gives the result if there is one."""
        arity, module = write.__code__.co_argcount - len(settings) - 1, ir.Module()
        code = Code(ir.Function(module, _signature(arity), "main").append_basic_block())
        result = write(*settings, code, *(Size(code, argument) for argument in code.function.args))
        code.ret(_plain(0 if result is None else result))
        self._engine = _compile(module)  # owns the machine code
        self.address: int = self._engine.get_function_address("main")
        self.call = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)(self.address)


def native(write: Callable[..., Size | None]) -> Callable[..., Native]:
    """Compile it when it is first asked for with these settings. The code lasts as long as the process."""
    return cache(partial(Native, write))


@cache
def has(feature: str) -> bool:
    return bool(llvm.get_host_cpu_features().get(feature))


def _signature(arity: int) -> ir.FunctionType:
    return ir.FunctionType(SIZE, [SIZE] * arity)


def _plain(number: Size | int) -> ir.Value:
    return number.value if isinstance(number, Size) else SIZE(number)


def _compile(module: ir.Module) -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine
