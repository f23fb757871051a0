#!/bin/sh
# Stands in for a remote archive: 900 kB of readings for each field.
mkdir -p archive
for field in "$@"; do
    awk 'BEGIN { srand(); for (i = 0; i < 100000; i++) printf "%08.4f\n", 100 * rand() }' >"archive/$field.txt"
done
