name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # Debian has the LLVM that bpf-linker needs and the kernel that the VM test boots.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --volume /lib/modules:/lib/modules:ro
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          key: ${{ runner.arch }}-${{ hashFiles('**/Cargo.lock') }}
          restore-keys: ${{ runner.arch }}-
          path: |
            ~/.cache/shunt
            /usr/local/cargo/registry
            target
      - name: Load the kernel modules of the lab's networks
        run: apt-get update && apt-get install --yes kmod && modprobe --all br_netfilter nf_conntrack vxlan
      - run: cargo xtask test
      - run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
