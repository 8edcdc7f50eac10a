#!/usr/bin/env bash
# Runs every linter. `--fix` only reformats; `FILE...` runs clang-tidy on those files alone.
set -euo pipefail
cd "$(dirname "$0")/.."

# Formatting differs between versions, so one is named. clang-tidy 22 skips system headers and is
# several times faster than 19, which serves where the distribution has nothing newer.
tools/apt.sh clang-format-19
tidy=clang-tidy-22
apt-cache show $tidy >/dev/null 2>&1 || tidy=clang-tidy-19

sources() { git ls-files -z --cached --others --exclude-standard '*.c' '*.cpp' '*.cu' '*.h' '*.hpp'; }

if [ "${1:-}" = --fix ]; then
  sources | xargs -0 clang-format-19 -i
  .venv/bin/ruff check -q --fix-only
  .venv/bin/ruff format -q
  exit
fi

sources | xargs -0 clang-format-19 --dry-run -Werror
.venv/bin/ruff check
.venv/bin/ruff format --check
.venv/bin/mypy
.venv/bin/python tools/check_layers.py

tools/apt.sh $tidy
# Whole layers are checked as one unit each, which takes a third of the time.
unity=$([ $# = 0 ] && echo ON || echo OFF)
cmake --preset dev -B build/lint -DMOORAGE_BENCHMARKS=ON -DMOORAGE_WERROR=OFF -DMOORAGE_UNITY="$unity" >/dev/null
run-$tidy -quiet -j "$(nproc)" -p build/lint "${@:-^$PWD/(src|tests|bench|examples|python|build/lint)/}"
