import threading
from types import SimpleNamespace

import triton

from headrace.kernels.gpu import launcher as module
from headrace.progress import silent


def test_binaries_get_their_launchers_while_no_other_thread_loads_one(monkeypatch):
    """Otherwise a binary may get the launcher of another, which takes other arguments."""
    events = []

    class Binary:
        src = metadata = None

        def __getitem__(self, grid):
            events.append(("load", threading.current_thread()))

    @module.kernel()
    def empty(SIZE: triton.language.constexpr):
        pass

    driver = SimpleNamespace(launcher_cls=lambda *_: events.append(("build", threading.current_thread())))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(empty, "_compiler", SimpleNamespace(warmup=lambda *_, **__: Binary()))
    with module.compile_only(lambda: None, silent):
        for size in (*range(20), 7):
            empty[(1,)](size)
    here = threading.current_thread()
    assert [(kind, thread is here) for kind, thread in events] == [("build", False)] * 20 + [
        ("load", True)
    ] * 20
