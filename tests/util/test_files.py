import pytest

from featurestore.errors import StorageError
from featurestore.util.files import atomic_path, atomic_write, output_file


def test_a_file_is_replaced_only_by_a_complete_one(tmp_path):
    path = tmp_path / "new" / "file"
    with atomic_write(path) as file:
        file.write(b"old")
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "folder") as temporary:
        (temporary / "half").mkdir(parents=True)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with atomic_path(tmp_path / "folder") as temporary:
        (temporary / "whole").mkdir(parents=True)
    assert (tmp_path / "folder" / "whole").is_dir()


def test_a_refused_output_names_the_file(tmp_path):
    with pytest.raises(StorageError, match="Can't write"), output_file(tmp_path) as file:
        file.write(b"a folder has this name")
