#!/bin/sh
# Starts one job of the workflow:
#
#     start.sh OUTPUT... -- NAME=VALUE... -- PROGRAM ARGUMENT...
#
# PROGRAM can be "--either PATH NAME": the program at PATH if this host has it, and else NAME.
# In every word, \0NNN stands for the byte with that octal value.

decode() {
    case $1 in
        *\\*) dag_word=$(printf '%b.' "$1") && dag_word=${dag_word%.} dag_decoded=yes ;;
        *) dag_word=$1 ;;
    esac
}

# The output of an earlier run must not pass for this one's.
make_room() {
    while [ "$1" != -- ]; do
        decode "$1" && shift
        case $dag_word in
            ?*/*) [ -d "${dag_word%/*}" ] || mkdir -p -- "${dag_word%/*}" || exit ;;
        esac
        case $dag_word in
            # dagman cannot be told of such a name, and so has not looked whose file this is.
            *[[:cntrl:]]*|*'$$('*) [ ! -f "$dag_word" ] || mv -- "$dag_word" "$dag_word.kept-$$" || exit ;;
        esac
        # A link that leads nowhere goes too. One to a folder stays, as it may be the user's way to a larger disk.
        if [ -f "$dag_word" ] || { [ -L "$dag_word" ] && [ ! -e "$dag_word" ]; }; then rm -f -- "$dag_word" || exit; fi
    done
}

become_program() {
    while [ "$1" != -- ]; do shift; done
    shift
    while [ "$1" != -- ]; do
        decode "$1" && shift
        export "$dag_word"
    done
    shift
    case $* in
        *\\*) for dag_word do decode "$dag_word" && shift && set -- "$@" "$dag_word"; done ;;
    esac
    if [ "$1" = --either ]; then
        if [ -x "$2" ]; then dag_word=$2; else dag_word=$3; fi
        shift 3 && set -- "$dag_word" "$@"
    fi
    exec "$@"
}

dag_decoded=
make_room "$@"
# dagman's own worker looks for the outputs, if their names need no decoding. HTCondor does not.
if [ "$1" = -- ] || { [ -n "$_DAGMAN_LAUNCH" ] && [ -z "$dag_decoded" ]; }; then
    become_program "$@"
fi
(become_program "$@") || exit
while [ "$1" != -- ]; do
    decode "$1" && shift
    [ -e "$dag_word" ] || { printf 'it exited with 0 but did not make %s\n' "$dag_word" >&2 && exit 1; }
done
