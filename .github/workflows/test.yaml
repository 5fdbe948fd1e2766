# These runners have cgroup v2 and no real traces, so the run ends by naming the tests that it left out.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # The lab's system packages are Debian's.
    container: {image: "rust:1.95-bookworm", options: --init}
    timeout-minutes: 45
    steps:
      - run: apt-get update && apt-get install -y python3-venv && rustup component add clippy rustfmt
      - uses: actions/checkout@v4
      - run: .ci/run
