"""Control flow, integers and compilation. Every argument is a 64-bit word, and nothing checks it."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar, cast

from llvmlite import binding as llvm
from llvmlite import ir

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()

T = TypeVar("T")  # a record's field: the value that Python stores, or the `Word` that traced code loads
Record = TypeVar("Record", bound=tuple[Any, ...])


def _operator(instruction: str, *condition: str) -> Callable[["Word", "Word | int"], "Word"]:
    def apply(left: "Word", right: "Word | int") -> "Word":
        return Word(left.code, getattr(left.code, instruction)(*condition, left.value, _to_ir(right)))

    return apply


@dataclass(frozen=True)
class Word:
    """A traced 64-bit count, address or condition. Its operators emit instructions."""

    code: "Builder"
    value: ir.Value

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __lshift__ = _operator("and_"), _operator("or_"), _operator("shl")
    __lt__, __gt__ = _operator("icmp_signed", "<"), _operator("icmp_signed", ">")

    def at_most(self, bound: "Word | int") -> "Word":
        return (self < bound).select(self, bound)

    def at_least(self, bound: int) -> "Word":
        return (self > bound).select(self, bound)

    def select(self, if_true: "Word | int", if_false: "Word | int") -> "Word":
        return Word(self.code, self.code.select(self.value, _to_ir(if_true), _to_ir(if_false)))

    def ceil_div(self, size: "Word") -> "Word":
        return (self + size - 1) // size

    def to(self, type: ir.Type) -> ir.Value:
        return self.code.inttoptr(self.value, type.as_pointer())

    def load(self, type: ir.Type) -> ir.Value:
        return self.code.load(self.to(type), align=1)

    def store(self, value: ir.Value) -> None:
        self.code.store(value, self.to(value.type), align=1)

    def __getitem__(self, index: "Word | int") -> "Word":
        """Load from the array of words at this address."""
        return Word(self.code, (self + index * 8).load(I64))

    def __setitem__(self, index: "Word | int", value: "Word | int") -> None:
        (self + index * 8).store(_to_ir(value))

    def record(self, kind: type[Record]) -> Record:
        """Load a named tuple of words from this address."""
        fields: Any = kind
        return cast(Record, fields._make(self[index] for index in range(len(fields._fields))))

    def acquire(self, index: int) -> "Word":
        """Load a word with acquire ordering."""
        return Word(self.code, self.code.load_atomic((self + index * 8).to(I64), "acquire", 8))

    def release(self, index: "Word | int", value: "Word | int") -> None:
        self.code.store_atomic(_to_ir(value), (self + index * 8).to(I64), "release", 8)

    def fetch_add(self, index: "Word | int", step: "Word | int") -> "Word":
        """Add atomically, and return the old value."""
        place = (self + index * 8).to(I64)
        return Word(self.code, self.code.atomic_rmw("add", place, _to_ir(step), "acq_rel"))


@dataclass(frozen=True)
class Ints:
    """An array of int32."""

    address: Word

    def __getitem__(self, index: Word | int) -> Word:
        code = self.address.code
        return Word(code, code.sext((self.address + index * 4).load(I32), I64))

    def __setitem__(self, index: Word | int, value: Word | int) -> None:
        (self.address + index * 4).store(self.address.code.trunc(_to_ir(value), I32))


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """Emits the body of a function."""

    def word(self, number: int) -> Word:
        return Word(self, I64(number))

    def variable(self, first: ir.Value) -> ir.Value:
        with self.goto_entry_block():
            place = self.alloca(first.type)
        self.store(first, place)
        return place

    def stack_words(self, count: int) -> Word:
        """Allocate zeroed words on the stack, and return their address."""
        return Word(self, self.ptrtoint(self.variable(ir.ArrayType(I64, count)(None)), I64))

    def when(self, condition: Word) -> AbstractContextManager[None]:
        return self.if_then(condition.value)  # type: ignore[no-any-return]

    @contextmanager
    def while_(self, condition: Callable[[], Word]) -> Iterator[None]:
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition().value, body, after)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(after)

    @contextmanager
    def loop(self, stop: Word, step: int = 1) -> Iterator[Word]:
        """for index in range(0, stop, step)"""
        counter = self.variable(I64(0))
        with self.while_(lambda: Word(self, self.load(counter)) < stop):
            yield (index := Word(self, self.load(counter)))
            self.store((index + step).value, counter)

    def call_at(self, function: Word | int, *arguments: Word | int) -> Word:
        """Call a JIT function by its address."""
        target = self.inttoptr(_to_ir(function), _signature(len(arguments)).as_pointer())
        return Word(self, self.call(target, list(map(_to_ir, arguments))))

    def extern(self, name: str, result: ir.Type, *arguments: ir.Value, **options: Any) -> ir.Value:
        """Call an LLVM intrinsic or a function of the C library."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments, **options)


class JitFunction:
    """A function compiled for this CPU. `call` releases the GIL."""

    def __init__(self, trace: Callable[..., Word | None], *settings: object) -> None:
        """`trace(*settings, builder, *arguments)` emits the body and returns the result, if any."""
        arity, module = trace.__code__.co_argcount - len(settings) - 1, ir.Module()
        code = Builder(ir.Function(module, _signature(arity), "main").append_basic_block())
        result = trace(*settings, code, *(Word(code, argument) for argument in code.function.args))
        code.ret(_to_ir(0 if result is None else result))
        self._engine = _compile(module)  # owns the machine code
        self.address: int = self._engine.get_function_address("main")
        self.call = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)(self.address)


def jit(trace: Callable[..., Word | None]) -> Callable[..., JitFunction]:
    """Make `f(*settings)` return a `JitFunction`, compiled once and kept for the life of the process."""
    return cache(partial(JitFunction, trace))


@cache
def cpu_has(feature: str) -> bool:
    return bool(llvm.get_host_cpu_features().get(feature))


def _signature(arity: int) -> ir.FunctionType:
    return ir.FunctionType(I64, [I64] * arity)


def _to_ir(number: Word | int) -> ir.Value:
    return number.value if isinstance(number, Word) else I64(number)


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
