name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

env:
  # An environment with the CUDA build of torch takes 6 of the 14 GB that a runner is sure to have. A cache would add 3.
  PIP_NO_CACHE_DIR: "1"

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ci/test

  versions:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.12", torch: "2.11" }
          - { python: "3.13", torch: "2.13" }
          - { python: "3.14", torch: "2.14" }
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: ci/matrix
        env:
          PYTHONS: python
          TORCH: ${{ matrix.torch }}

  arm:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes g++-aarch64-linux-gnu qemu-user
      - run: ci/arm

  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    runs-on: ${{ matrix.machine == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-latest' }}
    strategy:
      matrix:
        python: [cp311, cp312, cp313, cp314]
        machine: [x86_64, aarch64]
    steps:
      - uses: actions/checkout@v6
      - run: pipx run 'cibuildwheel>=3.2' --only ${{ matrix.python }}-manylinux_${{ matrix.machine }}
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.machine }}
          path: wheelhouse/*.whl
