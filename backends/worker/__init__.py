"""The worker: what runs every job, on whatever host the job lands.

It uses only the standard library of Python 3.8, and imports its own modules relatively.
`base.bundle.zip_bytes()` packs it into one file for a host that has only `python3`.

A `protocol.Task` says what to run, and a `protocol.Config` what the host offers. The worker answers with `reports`,
and each task gets exactly one of `reports.LAST`. At the manager's end, `base.tasks` makes tasks of launches and
events of reports.

From the bottom up, each part imports only those above it in this list:

    reports, protocol   what is sent
    system/             the operating system and the hardware
    files/              moving a task's files
    chirp/              what a running job may ask for: its attributes, and files of its submit folder
    job/                the life of one task; start at `job.phases`
    lending/            giving way to the owner of a borrowed machine
    pool/               one process that runs many tasks on a host, and outlives its client
    client/             starting a pool, finding it again, and settling what a dead one left behind
    batch/              one task as the job of a batch system

`python3 worker.zip single TASK_FILE RECORDS_FOLDER` runs one task: see `batch.single`.

`python3 worker.zip relay FOLDER RUN_ID` is a pool's client behind stdin and stdout, for use over SSH. FOLDER must
be for that host alone. A new relay ends the one before it, and then writes the line `["hello", VERSION, SURVEY]`;
wait for it, since a login script may print first. All further lines are reports, or `["alive"]`.
Send it these lines, made by `protocol.line`, starting with the first two:

    ["configure", CONFIG]     at any time again
    ["adopt", [TAG, ...]]     every task sent through an earlier relay that has had no last report
    Encoder().encode(tasks)   tasks to run; use a new Encoder for each relay
    ["cancel", [TAG, ...]]
    ["withdraw", [TAG, ...]]
    ["forget", [TAG, ...]]    their last reports are safe with you; until then, `adopt` tells them again
    ["sleep", [COMMAND, SECONDS, CONDITIONS]]     see `lending.sleeper`

At the end of its input the relay lets go: tasks run on, and with none left the pool ends and cleans up.
"""
