# Sourced by the other scripts, which then work from the project's root.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# What is installed for this project alone: a newer libfuse, and the oracles.
deps=${GRAFTFS_DEPS:-$PWD/.deps}
venv=$deps/venv
newer_libfuse=$deps/libfuse/lib/pkgconfig

# Without bytecode, each of the tests' many Pythons would compile torch anew, for ten seconds.
unset PYTHONDONTWRITEBYTECODE

# The tests of mounts often wait, so pytest has more workers than there are cores.
workers=$((${JOBS:-$(nproc)} + 2))

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_packages() {
  local states
  states=$(dpkg-query --show --showformat='${db:Status-Status}\n' "$@" 2>&1 || true)
  if grep -qv '^installed$' <<<"$states"; then
    echo "Installing Debian packages"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq --no-install-recommends --no-upgrade "$@" >/dev/null
  fi
}

# The oracles' pins overrule each other's bounds: llm-compressor asks for an older transformers
# than the one that the servers use, and works with it all the same.
install_python() {
  "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" \
    --overrides tests/requirements.txt --requirements "$1"
}

# build FOLDER [CMAKE OPTION...] takes the newer libfuse if there is one, unless $libfuse is set.
# It builds $targets, or everything.
build() {
  CMAKE_GENERATOR=Ninja PKG_CONFIG_PATH=${libfuse-${PKG_CONFIG_PATH:+$PKG_CONFIG_PATH:}$newer_libfuse} \
    cmake -S . -B "$@" | { grep libfuse || true; }
  cmake --build "$1" --parallel "${JOBS:-$(nproc)}" --target ${targets:-all} |
    { grep -v -E '^\[ *[0-9]+(%|/[0-9]+)\]' || true; }
}

# llvm has the program that names the frames in a sanitizer's report.
install_clang() { install_packages clang clang-format clang-tidy libclang-rt-dev lld llvm; }

# The sanitizers take clang, which adds them in a fraction of GCC's time. A layer is one file, so
# that the libraries' templates are compiled once. Highway falls back on scalars, as under GCC 12.2,
# because its emulated vectors would cost clang minutes for one kernel. UBSan traps where it can,
# since the tables for its messages would slow every start.
sanitized_flags="-DHWY_BROKEN_EMU128=1 -fsanitize-trap=undefined -fno-sanitize-trap=vptr,function"
sanitized_options=(-DCMAKE_BUILD_TYPE=None -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
  -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS="$sanitized_flags"
  -DCMAKE_{EXE,SHARED}_LINKER_FLAGS=-fuse-ld=lld)
address_options=("${sanitized_options[@]}" -DGRAFTFS_SANITIZE=address,undefined)
