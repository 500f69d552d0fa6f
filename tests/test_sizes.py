import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoehorn.profiler._sizes import Share, format_size, parse_budget, parse_size


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (123, 123),
        ("123", 123),
        (8e9, 8 * 10**9),
        ("500MB", 500 * 10**6),
        ("500mb", 500 * 10**6),
        ("1.5 GiB", 3 << 29),
        ("2g", 2 << 30),
        (" 64Ki ", 64 << 10),
        ("10 bytes", 10),
    ],
)
def test_sizes_as_people_type_them(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize("size", [0.5, "0.5", 1.0, 0, -1, "", "GiB", "1 XB", "1e999", float("nan")])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(ValueError, match="The size"):
        parse_size(size)


def test_shares():
    assert [parse_budget(text).of(1000) for text in ("50%", " 12.5 % ", "150%")] == [500, 125, 1500]
    for text in ("0%", "%", "-5%", "5%%"):
        with pytest.raises(ValueError, match="not a share"):
            parse_budget(text)


@given(st.integers(1, 2**49))
def test_a_printed_size_reads_back(count):
    assert parse_size(format_size(count).replace(",", "")) == pytest.approx(count, rel=0.006)


@given(st.text() | st.text("0123456789._%kKmMgGiIbB "))
def test_any_text_is_a_budget_or_a_clear_error(text):
    try:
        budget = parse_budget(text)
    except ValueError as error:
        budget = str(error)
    assert isinstance(budget, Share | int) or budget.startswith("The budget")
