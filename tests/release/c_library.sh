#!/bin/sh
# The installed C library as its users meet it: tests/release/c_library.sh BUILD_FOLDER
set -eu
build=$(cd "$1" && pwd)
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

echo "It installs, and still works after a move"
cmake --install "$build" --prefix "$work/staged" >/dev/null
cd "$work"
mv staged prefix
lib=$(dirname "$(find "$work/prefix" -name libmultihead.so)")
cp "$here/../../examples/generate.c" "$here/CMakeLists.txt" .

echo "The shared library exports the header's functions and nothing else"
grep '^MHA_API' prefix/include/multihead.h | grep -o 'mha_[a-z_]*(' | tr -d '(' | sort >declared
nm --dynamic --defined-only "$lib/libmultihead.so" | awk '{print $3}' | sort | diff declared -

echo "The static library defines only mha_ names"
if nm --extern-only --defined-only "$lib/libmultihead.a" | awk 'NF == 3 {print $3}' | grep -v '^mha_'; then
    exit 1
fi

echo "The header is strict C11 and C++11"
cc -std=c11 -pedantic -Wall -Wextra -Werror -fsyntax-only -x c prefix/include/multihead.h
echo '#include <multihead.h>
int main() { mha_options o = {}; return mha_attention(0, 0, 0, 0, &o) != MHA_INVALID; }' >user.cpp
export PKG_CONFIG_PATH="$lib/pkgconfig"
# shellcheck disable=SC2046 # pkg-config prints several words
c++ -std=c++11 -pedantic -Wall -Wextra -Werror user.cpp $(pkg-config --cflags --libs multihead) -o user
LD_LIBRARY_PATH=$lib ./user

echo "pkg-config, shared and static"
# shellcheck disable=SC2046
cc generate.c $(pkg-config --cflags --libs multihead) -lm -o shared
LD_LIBRARY_PATH=$lib ./shared
# shellcheck disable=SC2046
cc generate.c $(pkg-config --static --cflags --libs multihead | sed 's/-lmultihead/-l:libmultihead.a/') -o static
./static

echo "find_package, shared and static"
cmake -S . -B consumer -DCMAKE_PREFIX_PATH="$work/prefix" >/dev/null
cmake --build consumer >/dev/null
consumer/with_multihead
consumer/with_multihead_static
