import pytest
from agents.programs import install
from agents.servers import trained


@pytest.fixture(scope="session", autouse=True)
def installed():
    install()


@pytest.fixture(scope="session")
def granite_server():
    with trained() as server:
        yield server


@pytest.fixture
def granite(granite_server):
    """A server over Granite 4.0 350M, with nothing recorded yet."""
    granite_server.turns.clear()
    granite_server.exchanges.clear()
    yield granite_server
    for turn in granite_server.turns:
        print(f"\n{turn.tokens:,} tokens, {turn.end and turn.end.cached} cached: {turn.reply!r}", end="")
