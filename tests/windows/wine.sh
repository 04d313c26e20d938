#!/usr/bin/env bash
# Runs a command of Windows' own Python under Wine, such as `tests/windows/wine.sh -m ckpttool --help`.
# The first call sets up that Python in .wine/, without TensorFlow. It needs micromamba, and Debian's wine, wine64
# and binutils-mingw-w64-x86-64.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
home=${CKPT_WINE:-$root/.wine}
export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d;mscoree,mshtml=d"
export LC_ALL=C.UTF-8 PYTHONPATH="Z:$root"

if [ ! "$home/installed" -nt "$root/constraints.txt" ]; then
    rm -rf "$home"
    mkdir -p "$home"
    wine winecfg -v win10
    micromamba create --quiet --yes --platform win-64 --channel conda-forge --prefix "$home/python" python=3.12

    # pip judges markers by the system that it runs on, so it would leave out colorama.
    "${PYTHON:-python3}" - "$root/pyproject.toml" >"$home/requirements.txt" <<'END'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    required = tomllib.load(file)["project"]["dependencies"]
print(*(each for each in required if not each.startswith("tensorflow")), "colorama", "hypothesis", "pytest", sep="\n")
END
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --platform win_amd64 --python-version 3.12 --only-binary :all: \
        --target "$home/python/Lib/site-packages" --constraint "$root/constraints.txt" -r "$home/requirements.txt"

    # Wheels built with Rust import a function that Wine 8 lacks. It has the same one under an older name.
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
    x86_64-w64-mingw32-ld --shared -e 0 "$home/random.def" -o "$home/python/bcryptprimitives.dll"
    rm "$home/python/DLLs/_wmi.pyd"  # it crashes Wine 8, and the `platform` module does without it
    touch "$home/installed"
fi
# Python cannot start on a file that Wine inherits as a standard stream, but can on a pipe.
true | wine "$home/python/python.exe" "$@" 2>&1 | cat
