name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: debian:12
      # The tests mount FUSE and loop devices, and make mount namespaces. Their files must lie on a
      # real disk, and not on the container's overlayfs.
      options: --privileged --init --volume /dev:/dev --volume /tmp
    steps:
      - name: Install micromamba, for a newer libfuse, llama.cpp, Ollama and actionlint
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends bzip2 ca-certificates curl git
          curl --fail --silent --show-error --location "$PACKAGE" | tar -xj -C /usr/local bin/micromamba
        env:
          PACKAGE: https://conda.anaconda.org/conda-forge/linux-64/micromamba-2.9.0-0.tar.bz2
      - uses: actions/checkout@v4
      - run: .ci/run
