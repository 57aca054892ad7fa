#!/usr/bin/env bash
# Runs the tests of the C kernels under AddressSanitizer and UBSan, on a copy of the package. It needs gcc.
set -euo pipefail
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")/../.."
cp -r tensorcheck tests setup.py pyproject.toml README.md "$copy"
cd "$copy"
rm -f tensorcheck/arrays/numerics/*.so
CFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" python setup.py -q build_ext --inplace
export LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc
python -m tensorcheck --version | grep native
python -m pytest -qs tests/arrays/numerics tests/api
