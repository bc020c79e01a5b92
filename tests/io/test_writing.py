"""No file is overwritten, or left half written."""

import pytest

from pyops.io import writing


def test_a_file_is_never_replaced(tmp_path):
    path = tmp_path / "new/curves.png"
    with writing.creating(path) as file:
        file.write(b"mine")
    with pytest.raises(ValueError, match="is there already"):
        writing.creating(path)
    assert path.read_bytes() == b"mine"
    assert list(path.parent.iterdir()) == [path]


def test_nor_one_that_appears_meanwhile(tmp_path):
    path = tmp_path / "curves.png"
    with pytest.raises(ValueError, match="is there already"), writing.creating(path):
        path.write_bytes(b"mine")
    assert [own.read_bytes() for own in tmp_path.iterdir()] == [b"mine"]


def test_nor_a_broken_link(tmp_path):
    (tmp_path / "link").symlink_to("absent")
    with pytest.raises(ValueError, match="is there already"):
        writing.creating(tmp_path / "link")


def test_a_failed_update_keeps_the_old_content(tmp_path):
    path = tmp_path / "last.ckpt"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), writing.replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [own.read_bytes() for own in tmp_path.iterdir()] == [b"old"]


def test_each_folder_is_new(tmp_path):
    (tmp_path / "unet-2").touch()
    assert [writing.new_folder(tmp_path, "unet").name for _ in range(2)] == ["unet-1", "unet-3"]
