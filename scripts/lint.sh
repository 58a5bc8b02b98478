#!/bin/sh
# Runs every linter, the slow one last. `make lint` passes a Python and a build folder, which is
# configured with the tests and MPI so that clang-tidy sees both halves of src/cli/mpi.c.
set -eu

build=$1 python=$2
tools=$build/linters

[ -x "$tools/bin/pip" ] || "$python" -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check mypy==2.5.0 ruff==0.17.8

set -x
"$tools/bin/ruff" format --check
"$tools/bin/ruff" check
"$tools/bin/mypy"
shellcheck scripts/*.sh .ci/run
"$python" scripts/check_layers.py
find examples fuzz include python src tests -name '*.[ch]' -exec clang-format --dry-run --Werror {} +
# The analyser takes most of the time, in step with the nodes that it may visit in each function.
find examples python src tests/unit -name '*.c' -print0 |
    xargs -0 -n 1 -P "$(nproc)" clang-tidy --quiet -p "$build" --extra-arg=-fno-caret-diagnostics \
        --extra-arg=-Xclang --extra-arg=-analyzer-config \
        --extra-arg=-Xclang --extra-arg="max-nodes=${ANALYZER_NODES:-75000}"
