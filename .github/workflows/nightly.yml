name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  stage:
    strategy:
      fail-fast: false
      matrix:
        stage: [wheel, packages, arm64, address, slow, fuzz, sweep]
    uses: ./.github/workflows/stage.yml
    with:
      command: .ci/nightly ${{ matrix.stage }}
      minutes: 180
