name: CI

on:
  push:
    branches: [main]
  pull_request:
  # A run that is started by hand has the long matrix too.
  workflow_dispatch:
  # release.yml runs the tests on a tag.
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ github.event_name == 'workflow_dispatch' && 300 || 90 }}
    # Debian has the LLVM that bpf-linker needs and the kernels that the guests boot.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --volume /lib/modules:/lib/modules:ro
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade tests build the last release from the history.
          fetch-depth: 0
      # The container's user does not own the checkout, so git would refuse to read that history.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/cache@v4
        with:
          key: ${{ runner.arch }}-${{ hashFiles('**/Cargo.lock') }}
          restore-keys: ${{ runner.arch }}-
          path: |
            ~/.cache/shunt
            /usr/local/cargo/registry
            target
      - name: Load the kernel modules of the lab's networks
        run: apt-get update && apt-get install --yes kmod && modprobe --all br_netfilter nf_conntrack tun vxlan
      - run: cargo xtask test ${{ github.event_name == 'workflow_dispatch' && '--all' || '' }}
