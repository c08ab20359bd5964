import os

import pytest
import torch
from helpers import check

from pycompile.runtime.cpu import cores, toolchain

AFFINITY = 8
VERSION_1 = "4:cpu,cpuacct:/docker/a\n3:cpuset:/\n0::/\n"
# The process's cgroups, the files under the mount point, and the cores that follow.
HOSTS = {
    "no cgroups": (None, {}, AFFINITY),
    "no quota": ("0::/\n", {"cpu.max": "max 100000\n"}, AFFINITY),
    "a container": ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
    "half a core": ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
    "more time than cores": ("0::/\n", {"cpu.max": "9600000 100000\n"}, AFFINITY),
    "a parent's quota": ("0::/a/b:c\n", {"a/cpu.max": "250000 100000\n", "a/b:c/cpu.max": "400000 100000\n"}, 3),
    "version 1": (VERSION_1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    "version 1, no quota": (VERSION_1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, AFFINITY),
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    def pretend(memberships, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        if memberships:
            (tmp_path / "memberships").write_text(memberships)

    monkeypatch.setattr(cores, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(AFFINITY)))
    return pretend


@pytest.mark.parametrize("name", HOSTS)
def test_the_least_of_affinity_and_quotas(name, host):
    memberships, files, expected = HOSTS[name]
    host(memberships, files)
    assert cores.usable_cores() == expected


def test_a_container_starts_as_many_compilers_as_it_has_cores(host, tmp_path, monkeypatch):
    host(*HOSTS["a container"][:2])
    started, build = [], toolchain.build_libraries
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "build_libraries", lambda *args: started.append(len(args[0])) or build(*args))
    check(lambda x, y, z: (x.exp(), y.sin(), z.tanh()), *map(torch.randn, (100, 200, 300)), kernels=3)
    assert started == [2]
