from pathlib import Path

from helpers import run_python


def test_two_ranks_on_loopback():
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("ranks.py")
    output = run_python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, script, GLOO_SOCKET_IFNAME="lo"
    )
    assert output.count("passed") == 2 * 5, output
