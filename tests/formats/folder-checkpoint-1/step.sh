#!/bin/sh
[ -f place ] || { echo "$_DAGMAN_LAUNCH" >place; exit 85; }
# Only a later launch finishes, and its output tells which one saved the checkpoint.
[ "$(cat place)" = "$_DAGMAN_LAUNCH" ] && exec sleep 60
cp place out
