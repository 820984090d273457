"""Which `Host` headers are accepted."""

import pytest

from headrace.errors import HeadraceError
from headrace.hosts import AllowedHosts


@pytest.mark.parametrize(
    ("address", "names", "passing", "refused"),
    [
        (
            "127.0.0.1",
            [],
            ["localhost", "LocalHost.:1", "127.0.0.1:8080", "127.0.1.1", "[::1]", "[::1]:80", None],
            ["", "localhost.example", "127.0.0.1.example", "localhost:80@example", "192.0.2.1", "[::2]"],
        ),
        ("localhost", [], ["127.0.0.1"], ["a.example"]),
        ("::1", [], ["localhost"], ["a.example"]),
        ("::1", ["A.example:80", "2001:db8::1"], ["a.example:443", "[2001:db8::1]:1"], ["b.a.example"]),
        ("127.0.0.1", ["*"], ["a.example"], []),
        ("0.0.0.0", [], ["a.example", "192.0.2.1"], []),
        ("", [], ["a.example"], []),
        ("192.0.2.1", ["a.example"], ["a.example", "192.0.2.1:80", "localhost"], ["b.example"]),
    ],
)
def test_the_hosts_that_a_server_answers_to(address, names, passing, refused):
    hosts = AllowedHosts(address, names)
    assert [host for host in passing + refused if hosts.rejection(host)] == refused


def test_a_url_is_not_a_host():
    with pytest.raises(HeadraceError, match="--allowed-hosts takes names"):
        AllowedHosts(names=["http://a.example"])
