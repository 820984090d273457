from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.text.detokenizer import StopStrings


def test_only_what_may_become_a_stop_string_is_held():
    stops = StopStrings(["User:", ""])
    texts = ["Hi U", "s", "ed U", "ser", ": more"]
    assert [stops.push(text) for text in texts] == ["Hi ", "", "Used ", "", ""]
    assert stops.found == "User:"


def test_the_earliest_of_two_wins():
    stops = StopStrings(["c", "b"])
    assert (stops.push("abc"), stops.found) == ("a", "b")


@settings(derandomize=True, deadline=None, database=None)
@given(pieces=st.lists(st.text("ab", max_size=3)), stop=st.text("ab", min_size=1, max_size=4))
def test_where_the_text_is_split_does_not_matter(pieces, stop):
    stops = StopStrings([stop])
    passed = "".join(stops.push(piece) for piece in pieces if not stops.found) + stops.flush()
    assert passed == "".join(pieces).partition(stop)[0]
