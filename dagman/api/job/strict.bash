# Read by bash before a node's shell line, which runs with -euo pipefail. It explains why those options stopped it.

dagman_explain_failure() {
    local line=$1 code last_code hint= place=0 failed=
    shift
    for code; do
        place=$((place + 1))
        [ "$code" = 0 ] || failed=$place last_code=$code
    done
    if [ -z "$failed" ]; then
        return
    elif [ "$last_code" = 141 ]; then
        hint="A later command, such as head, stopped reading it. If that is meant, write: { COMMAND || [ \$? = 141 ]; } | head"
    elif [ "$last_code" = 1 ] && [[ $BASH_EXECUTION_STRING == *grep* ]]; then
        hint="grep exits with 1 when it finds nothing. If that is fine, write: { grep ... || [ \$? = 1 ]; }"
    fi
    if [ $# -gt 1 ]; then
        echo "dagman: line $line failed: command $failed of the $# in its pipe exited with $last_code." >&2
    elif [[ -n $hint || $BASH_EXECUTION_STRING == *$'\n'?* ]]; then
        echo "dagman: line $line failed with $last_code." >&2
    fi
    [ -z "$hint" ] || echo "$hint" >&2
}

dagman_explain_unset_variable() {
    local rest=$1 name
    while [[ $rest =~ \$\{?([A-Za-z_][A-Za-z0-9_]*)(:?[-+=?])?(.*) ]]; do
        name=${BASH_REMATCH[1]} rest=${BASH_REMATCH[3]}
        if [[ -z ${BASH_REMATCH[2]} && -z ${!name+set} ]]; then
            echo "dagman: $name is not set. Pass it with env= or include_env=, or write \${$name:-} if it may be empty." >&2
            return
        fi
    done
}

# Bash ignores a failure inside <(...), and the reader takes half of the data for all. Inside $(...), -e is off.
dagman_pass_failure_on() {
    if [[ $BASH_SUBSHELL != 0 && $- == *e* && $1 != 141 ]]; then kill -USR1 $$; fi
}

dagman_end_after_inner_failure() {
    [ "$1" = 0 ] || exit "$1"
    echo 'dagman: a command inside <(...) failed. If that is fine, write: <(COMMAND || true)' >&2
    trap - EXIT
    exit 1
}

# A single command needs none of this, and without traps bash becomes that command, which then gets the job's signals.
case $BASH_EXECUTION_STRING in
    *\;*[\|\;\&\$$'\n']*)
        trap 'dagman_explain_failure "$LINENO" "${PIPESTATUS[@]}"; trap - EXIT' ERR
        trap '[ $? = 0 ] || dagman_explain_unset_variable "$BASH_COMMAND"' EXIT
        ;;
esac
case $BASH_EXECUTION_STRING in
    *\<\(*)
        set -E
        trap 'dagman_codes=($? "${PIPESTATUS[@]}"); dagman_pass_failure_on "$dagman_codes"
            [[ $BASH_SUBSHELL != 0 || $- != *e* ]] || dagman_explain_failure "$((LINENO - 1))" "${dagman_codes[@]:1}"
            trap - EXIT' ERR
        trap 'dagman_end_after_inner_failure $?' USR1
        ;;
esac
