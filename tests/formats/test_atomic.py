import pytest

from headrace.errors import HeadraceError
from headrace.formats.atomic import FileKind, atomic_file, remove_abandoned, starts_with

NOTE = FileKind("a note", starts_with(b"note"), private=True)


@pytest.mark.parametrize("before", [None, b"", b"note: old"])
def test_a_file_replaces_nothing_an_empty_file_or_its_own_kind(tmp_path, before):
    path = tmp_path / "file"
    if before is not None:
        path.write_bytes(before)
    with atomic_file(path, kind=NOTE) as temporary:
        assert temporary.stat().st_mode & 0o777 == 0o600
        temporary.write_bytes(b"note: new")
    assert path.read_bytes() == b"note: new"
    assert list(tmp_path.iterdir()) == [path]


def test_another_kind_is_kept_even_if_it_appears_during_the_write(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(HeadraceError, match="it is not a note"), atomic_file(path, kind=NOTE):
        path.write_bytes(b"GGUF")
    with pytest.raises(HeadraceError, match="it is not a note"), atomic_file(path, kind=NOTE):
        pytest.fail("the refusal comes before the work")
    assert path.read_bytes() == b"GGUF"
    assert list(tmp_path.iterdir()) == [path]


def test_only_temporary_files_without_a_writer_are_removed(tmp_path):
    path, download = tmp_path / "a[1]", tmp_path / "model.gguf.partial"
    for file in (download, tmp_path / "a[1].0123abcd.partial", other := tmp_path / "b.0123abcd.partial"):
        file.write_bytes(b"data")
    with atomic_file(path, kind=NOTE) as temporary:
        temporary.write_bytes(b"note")
        assert set(tmp_path.iterdir()) == {download, other, temporary}
        remove_abandoned(tmp_path)
    assert set(tmp_path.iterdir()) == {download, path}
