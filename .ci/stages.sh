# Sourced by .ci/run and .ci/nightly, which list their stages in $stages.
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/common.sh"

# A test that lacks a mount or root then fails, where it would otherwise be left out.
export CI=true

announce() { echo "== $* (at $((SECONDS / 60)) min $((SECONDS % 60)) s)"; }

is_among() { [[ " ${*:2} " == *" $1 "* ]]; }

# choose_stages [STAGE...] keeps only these in $stages, in the order that it has them.
choose_stages() {
  local name chosen=()
  for name; do
    is_among "$name" "${stages[@]}" ||
      { echo "There is no stage '$name'. The stages are: ${stages[*]}" >&2; exit 2; }
  done
  for name in "${stages[@]}"; do
    if (($# == 0)) || is_among "$name" "$@"; then chosen+=("$name"); fi
  done
  stages=("${chosen[@]}")
}

# Calls stage_NAME for each stage. One that fails does not hide the results of the later ones.
run_stages() {
  local name status failed=()
  for name in "${stages[@]}"; do
    announce "$name"
    # In a condition, or before ||, bash would ignore the stage's own set -e.
    set +e
    (set -e; "stage_$name")
    status=$?
    set -e
    ((status == 0)) || failed+=("$name")
  done
  ((${#failed[@]} == 0)) || { announce "failed: ${failed[*]}"; exit 1; }
  announce "passed: ${stages[*]}"
}
