#!/bin/bash
# reproduce.sh LIB: builds the images from a clean copy of the sources in another folder, and
# compares them with those in LIB. Run it from the top of the checkout.
set -euo pipefail

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
tar -c --exclude=target --exclude=./build --exclude=.git . | tar -x -C "$copy"

images=(svsm.bin stub.bin)
env -u CARGO_TARGET_DIR make -s -C "$copy" "${images[@]/#/build/lib/nestedsgx/}"
for image in "${images[@]}"; do
    cmp "$1/$image" "$copy/build/lib/nestedsgx/$image"
done
