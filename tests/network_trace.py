"""Record every network call of a command and of the processes that it starts."""

import ipaddress
import re
import shutil

import pytest

from tests.support import own_network


def tracing_the_network(trace):
    """A command prefix. With -D the command stays a direct child, so nobody waits for what it leaves behind."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    calls = "connect,listen,sendto,sendmsg,sendmmsg"
    return [*own_network(), "strace", "-D", "-f", "--seccomp-bpf", "-yy", "-o", trace, "-e", calls]


def assert_only_loopback(trace):
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?([^\s>]+?)\]?:\d+\]>", trace)
    contacted = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace)
    assert len(listening) == len(re.findall(r"listen\(\d+<TCP", trace)) > 5
    assert len(contacted) > 5
    assert [address for address in {*listening, *contacted} if not is_loopback(address)] == []
    assert "htons(53)" not in trace
