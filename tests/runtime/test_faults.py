"""Whatever is wrong with the cache or the compiler, the result is eager's, with at most one warning."""

import errno
import os
import pty
import shlex
import shutil
import sys
import warnings

import pytest
from helpers import assert_compiled, compare, leaf, run_python

import pycompile
from pycompile.diagnostics import progress
from pycompile.errors import CompileWarning
from pycompile.runtime.cache import store
from pycompile.runtime.cpu import toolchain


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache, with 'odd' $name\né"
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(folder))
    return folder


def program(x):
    return x.exp().softmax(0) * 3


def run(warning=None):
    """Its statistics."""
    pycompile.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompileWarning)
        for function in (program, lambda x: x.cos()):
            compare(function, pycompile.compile(function), leaf(33))
    assert [warning in str(x.message) for x in caught] == [True] * bool(warning), [str(x.message) for x in caught]
    return pycompile.stats()


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "apt install g++"),
        ("false", "status 1"),
        ("true", "may not be a compiler"),
        ("sh -c 'kill -SEGV $$'", "status -11"),
    ],
)
def test_a_missing_or_crashing_compiler(monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    assert run(cause).eager_frames == 2


@pytest.mark.skipif(not shutil.which("clang++"), reason="clang is not installed")
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    assert run().kernels
    assert_compiled(graphs=2)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:9] + b"!" + data[10:], None]
)
@pytest.mark.parametrize("kind", ["frames", "backwards", "kernels", "libraries"])
def test_damaged_or_lost_blobs_are_made_again(kind, damage, monkeypatch):
    run()
    victims = [path for path in store.files() if kind in path.parts]
    for path in victims:
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert victims and run().traces == 2 * (kind == "frames")
    monkeypatch.setenv("CXX", "false")
    assert run().traces == 0
    assert_compiled(graphs=2)


def test_the_cache_is_private_and_one_that_others_can_write_is_not_read(cache):
    run()
    assert all(not path.stat().st_mode & 0o077 for path in (cache, *store.files()))
    cache.chmod(0o777)
    assert run("others can write").traces == 2
    assert_compiled(graphs=2)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(monkeypatch, code):
    def refuse(*paths):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", refuse)
    assert run(os.strerror(code)).kernels and not store.files()
    assert_compiled(graphs=2)


def test_a_file_in_the_folders_place(cache):
    cache.write_text("mine")
    run("cannot keep")
    assert_compiled(graphs=2)


def test_nothing_is_executed_from_a_folder(cache):
    """So `noexec` does not matter."""
    run()
    with open("/proc/self/maps", errors="replace") as maps:
        assert str(cache.parent) not in maps.read()
    assert_compiled(graphs=2)


def test_eviction_keeps_the_limit_and_what_is_in_use(cache, monkeypatch):
    monkeypatch.setenv("PYCOMPILE_CACHE_LIMIT_MB", "0.1")
    for number in range(40):
        store.write(f"choices/{number}", bytes(10_000))
        os.utime(cache / "pycompile-blobs" / "choices" / str(number), (number, number))
        assert store.read("choices/0")
    assert 50_000 < sum(status.st_size for status in store.files().values()) <= store.limit()
    monkeypatch.setenv("PYCOMPILE_CACHE_LIMIT_MB", "much")
    with pytest.raises(ValueError, match="PYCOMPILE_CACHE_LIMIT_MB"):
        pycompile.compile(program)


def test_many_processes_at_once_and_some_killed_in_mid_write():
    script = """
        import os, signal, warnings, torch, pycompile
        from pycompile.errors import CompileWarning

        def work(writes_left):
            def dying(*paths, replace=os.replace, left=[writes_left]):
                left[0] -= 1
                os.kill(os.getpid(), signal.SIGKILL) if left[0] == 0 else replace(*paths)

            os.replace, x = dying, torch.randn(50)
            torch.testing.assert_close(pycompile.compile(lambda x: x.sin().softmax(0))(x), x.sin().softmax(0))
            os._exit(pycompile.stats().graphs + 10 * pycompile.stats().traces)

        warnings.simplefilter("error", CompileWarning)
        pycompile.compile(lambda x: x + 1, backend="prims")(torch.ones(1))
        for writes in ([1], [2], [0] * 6, [0]):
            pycompile.reset()
            children = [os.fork() or work(count) for count in writes]
            print(*{os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children}, flush=True)
        """
    *killed, together, warm = run_python("-c", script).splitlines()
    assert killed == ["-9"] * 2 and set(together.split()) <= {"1", "11"} and warm == "1"


def test_processes_that_start_together_build_each_kernel_once(tmp_path):
    script = """
        import os, torch, pycompile

        def work():
            x = torch.randn(50)
            torch.testing.assert_close(pycompile.compile(lambda x: x.sin().softmax(0))(x), x.sin().softmax(0))
            os._exit(pycompile.stats().kernels)

        pycompile.compile(lambda x: x + 1, backend="prims")(torch.ones(1))
        children = [os.fork() or work() for _ in range(3)]
        print(*[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
        """
    compiler, runs = tmp_path / "compiler", tmp_path / "runs"
    compiler.write_text(f'echo run >> {shlex.quote(str(runs))}; exec {shlex.join(toolchain.find_compiler())} "$@"')
    assert run_python("-c", script, CXX=shlex.join(["sh", str(compiler)])).split() == ["1"] * 3
    assert runs.read_text().split() == ["run"]


def test_a_long_compilation_shows_on_a_terminal(monkeypatch):
    reader, writer = pty.openpty()
    with open(writer, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
        run()
        shown = os.read(reader, 10_000).decode()
    os.close(reader)
    assert "spent compiling program" in shown and shown.endswith("\x1b[K")
