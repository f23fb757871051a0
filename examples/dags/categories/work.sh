#!/bin/sh
# work.sh KIND SECONDS: be busy, and note the start and the end.
echo "$1 +1" >>work/log
sleep "$2"
echo "$1 -1" >>work/log
