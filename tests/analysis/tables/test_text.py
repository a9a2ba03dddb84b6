import pytest

from analysis.errors import InputError
from analysis.tables.text import decode

TEXT = "image,grade\nzoë – €,2\n"  # noqa: RUF001


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_read_with_or_without_a_byte_order_mark(encoding, mark):
    assert decode((mark + TEXT).encode(encoding), "t") == TEXT


def test_the_windows_code_page_is_read_with_its_line_endings():
    assert decode(TEXT.replace("\n", "\r\n").encode("cp1252") + b"\x1a", "t") == TEXT


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf"])
def test_an_empty_file_is_empty_text(content, caplog):
    assert decode(content, "t") == ""
    assert not caplog.records


@pytest.mark.parametrize(
    "content",
    ["image,grade\nŤažký,2\n".encode("cp1250"), "画像、等級\n".encode("shift_jis"), TEXT.encode("utf-16")[:-1]],
)
def test_a_file_that_fits_none_of_these_encodings_is_refused_and_not_guessed_at(content):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decode(content, "t")
