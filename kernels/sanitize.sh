#!/usr/bin/env bash
# Checks the kernels in builds of their own, from an x86-64 Linux machine.
#
#   sanitize.sh BIN [CHECK...]    BIN holds a Python with fnn's tests; the default is every check
#
# "neon" needs Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
bin=$(realpath -s "$1")
shift
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
best=$("$bin/python" -c 'from fnn.ops import native; print(native.choice().name)')

# build NAME FLAGS TARGETS [CMAKE OPTIONS...]
build() {
  cmake -S . -B "$scratch/$1" -DFNN_STRICT=ON -DFNN_REQUIRE_KERNELS=ON -DCMAKE_CXX_FLAGS="$2" \
    -DPython_EXECUTABLE="$bin/python" "${@:4}" >/dev/null
  # shellcheck disable=SC2086
  cmake --build "$scratch/$1" -j "$(nproc)" -t $3 >/dev/null
}

compare() { "$@" compare "$scratch/record"; }

echo "== threads"
build threads "" "check_$best"
"$scratch/threads/check_$best" write "$scratch/record"

for check in ${@:-address thread wide neon}; do
  [[ $check == threads ]] && continue
  echo "== $check"
  case $check in
    address) # the property tests, which conftest.py points at this build
      build address "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all" "$best"
      runtimes="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
      FNN_REPEATS=${FNN_REPEATS:-3} FNN_TEST_KERNELS="$scratch/address" FNN_KERNELS=$best LD_PRELOAD=$runtimes \
        ASAN_OPTIONS=detect_leaks=0 "$bin/pytest" -q -s tests/ops \
        -k "$best and not fluid or test_norms or test_attention or test_recurrences or handler"
      ;;
    thread)
      build thread "-g1 -fsanitize=thread" "check_$best"
      TSAN_OPTIONS=halt_on_error=1 compare setarch -R "$scratch/thread/check_$best"
      ;;
    wide) # AVX-512's sixteen lanes, on any processor
      build wide "-DFNN_WIDE -Wno-psabi" check_avx2
      compare "$scratch/wide/check_avx2"
      ;;
    neon)
      build neon -static check_neon -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DXLA_HEADERS="$("$bin/python" -c \
          'import jax; print(jax.ffi.include_dir())')"
      compare qemu-aarch64 "$scratch/neon/check_neon"
      ;;
    *) echo "there is no check named $check" >&2 && exit 2 ;;
  esac
done
