name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  stage:
    strategy:
      fail-fast: false
      matrix:
        stage: [tests, thread, address, lint]
    uses: ./.github/workflows/stage.yml
    with:
      command: .ci/run ${{ matrix.stage }}
      minutes: 30
