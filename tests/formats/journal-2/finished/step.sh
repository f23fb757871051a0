#!/bin/sh
echo "$1" >>ran
echo "$1" >"$1.out"
[ ! -e "$1.fails" ]
