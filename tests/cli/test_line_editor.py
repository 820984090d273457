import stat

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from headrace.cli.line_editor import typed_messages

CTRL_C, CTRL_D = "\x03", "\x04"


@pytest.fixture
def chat(monkeypatch, tmp_path):
    """Sends each string of keys once the message before it has been read, and returns the messages."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def send(*bursts, history=True):
        with create_pipe_input() as keys, create_app_session(input=keys):
            messages, read = typed_messages(history), []
            for burst in bursts:
                keys.send_text(burst)
                read.append(next(messages, None))
            return read

    return send


@pytest.mark.parametrize(
    "keys",
    [
        "\x1b[200~one\r\n\ttwo\x1b[201~\r",  # a paste that the terminal marks
        "one\r\ttwo\r",
        "one\n\ttwo\n",  # pasted during a reply
        "one\x1b\r\ttwo\r",
        '"""one\r\ttwo"""\r',
        f"other{CTRL_C}one\r\ttwo\r",
    ],
)
def test_several_lines_are_one_message(chat, keys):
    assert chat(keys, "three\r", CTRL_D) == ["one\n\ttwo", "three", None]


def test_ctrl_c_leaves_at_an_empty_prompt(chat):
    with pytest.raises(KeyboardInterrupt):
        chat(CTRL_C)


def test_history_is_kept_for_the_user_alone(chat, tmp_path):
    (folder := tmp_path / "headrace").mkdir(0o755)
    chat("a secret\r")
    chat("another\r", history=False)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "history")] == [0o700, 0o600]
    saved = (folder / "history").read_text()
    assert "a secret" in saved and "another" not in saved


def test_a_chat_goes_on_where_history_cannot_be_kept(chat, tmp_path, caplog):
    (tmp_path / "headrace").touch()
    assert chat("one\r") == ["one"]
    assert "history will not be kept" in caplog.text
