from pathlib import Path

import pytest
from helpers import run_python


def on_two_ranks(script, *arguments):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, Path(__file__).with_name(script)]
    return run_python(*command, *arguments, GLOO_SOCKET_IFNAME="lo")


def test_two_ranks_on_loopback():
    output = on_two_ranks("ranks.py")
    assert output.count("passed") == 2 * 5, output


def test_tensor_parallelism():
    pytest.importorskip("transformers")
    output = on_two_ranks("parallel_ranks.py")
    assert output.count("passed") == 2 * 5, output
