#!/bin/sh
# Calibrate the bundle that PERSIST3_BUNDLE names, unless it is there already.
# Reads the prompt sets in the folder $1, or fetches the public corpus if that folder is empty.
set -eu

if [ -f "$PERSIST3_BUNDLE" ]; then
    echo "Keeping the bundle $PERSIST3_BUNDLE."
    exit
fi

prompts=$1
found=$(ls -A "$prompts") # by itself, so that a folder that cannot be read stops us
if [ -z "$found" ]; then
    prompts=$PERSIST3_CACHE_DIR/corpus
    # A few missing files cost only their rows. This fails when too little is left to calibrate on.
    persist3 corpus fetch --out "$prompts"
fi
mkdir -p "$(dirname "$PERSIST3_BUNDLE")"
exec persist3 calibrate "$prompts" --out "$PERSIST3_BUNDLE"
