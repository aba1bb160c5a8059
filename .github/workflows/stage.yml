name: One stage, on a fresh Debian 12

on:
  workflow_call:
    inputs:
      command: {type: string, required: true}
      minutes: {type: number, required: true}

permissions:
  contents: read

jobs:
  run:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ inputs.minutes }}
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
      # The checkout belongs to another user, and scripts/check-package clones it.
      - run: git config --global --add safe.directory "*"
      - run: ${{ inputs.command }}
