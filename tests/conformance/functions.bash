# What the `run` script of a case can call. The runner makes `submit` one of the two submit_to_* functions.

marked() { grep -E '^(DONE|RETRY) ' "$1" | sort; }

submit_to_dag() {
  dag submit $FLAGS "$@" </dev/null >>"$LOG" 2>&1
  echo "exit $?"
}

submit_to_dagman() {
  local answer cluster events
  local -x PATH=$PATH:$(condor_config_val LIBEXEC) # jobs find condor_chirp there
  if ! answer=$(condor_submit_dag "$@" 2>&1); then
    echo "$answer" >>"$LOG"
    echo "exit 1"
    return
  fi
  cluster=$(sed -n 's/.*submitted to cluster \([0-9]*\).*/\1/p' <<<"$answer")
  events=$(sed -n 's/^Log of the life of condor_dagman itself *: //p' <<<"$answer")
  trap "condor_rm $cluster &>/dev/null; exit" TERM
  until grep -qE "^00[459] \(0*$cluster\." "$events"; do sleep 0.2; done
  condor_rm "$cluster" &>/dev/null # HTCondor starts a DAGMan again if it exits with more than 2
  echo "exit $(grep -A6 -E "^00[45] \(0*$cluster\." "$events" | sed -n 's/.*(return value \([0-9]*\)).*/\1/p' | head -n 1)"
}

# Wait until the DAG that condor_submit_dag has started last is over, and print its exit code.
await_dag() {
  until grep -sE '^00[0159] ' "$1.dagman.log" | tail -n 1 | grep -qE '^00[59]'; do sleep 0.2; done
  echo "exit $(sed -n 's/.*(return value \([0-9]*\)).*/\1/p' "$1.dagman.log" | tail -n 1)"
}

file_submit_to_dag() { submit_to_dag "$@" >/dev/null; }

file_submit_to_dagman() {
  local cluster
  for cluster in $(condor_submit -terse "$@" 2>>"$LOG" | cut -d. -f1); do
    while [ -n "$(condor_q "$cluster" -af ProcId)" ]; do sleep 0.2; done
  done
}

# Call condor_submit, and set $id to the cluster.
queue() { id=$(condor_submit -terse "$@" 2>>"$LOG" | cut -d. -f1); }

# Run a command, and print its output with ID for that cluster and ME for the user (but not in a path), and then its exit code.
said() {
  "$@" 2>>"$LOG" | sed "s/\b0*${id:-none}\b/ID/g; s,\(^\|[^-/[:alnum:]]\)$(id -un)\b,\1ME,g"
  echo "exit ${PIPESTATUS[0]}"
}
