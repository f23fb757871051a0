"""The worker: what runs every job, on whatever host the job lands.

It uses the standard library only, keeps to Python 3.8, imports its own modules relatively and nothing of
dagman or stork. `bundle.zip_bytes()` packs it into one file for a host that has only `python3`.

What goes in and what comes out
-------------------------------
A `task.Task` says what to run, and a `task.Config` what the host offers. `dagman._backends.base.tasks` makes tasks of
launches; a backend whose host sees other paths changes them with `_replace`. A report is the list
`[kind, time, tag, ...]` with the fields of the event of that name in `dagman.backend`, and
`dagman._backends.base.tasks.event_of` turns it into that event. Each task gets one report of a kind in `task.LAST`.

Three ways to run it
--------------------
`python3 worker.zip single TASK_FILE RECORDS_FOLDER` runs the one task in a file that holds
`single.task_text(config, task)`. It writes `TAG.start`, and later `TAG.result`, into the folder, each whole
or not at all; `single.read_reports(folder, tag)` reads them, and `single.read_latest` the reports in between.
It runs no tag twice. TERM is passed on to the job, which is then reported as evicted.
It exits with 0 once there is a result, whatever the job's own code.

`client.Client(folder, run_id, config)` drives a pool: a detached process that serves many tasks and outlives
its client. The client starts the pool, finds it again, and settles what a dead one left behind.

`python3 worker.zip relay FOLDER RUN_ID` is that client behind stdin and stdout, for use over SSH. FOLDER must
be for that host alone. A new relay ends the one before it, and then writes the line
`["hello", VERSION, machine.survey()]`; wait for it, since a login script may print first. All further lines
are reports, or `["alive"]`. Send it these lines, made by `task.line` and `task.Encoder`, starting with the first two:

    ["configure", CONFIG]     at any time again
    ["adopt", [TAG, ...]]     every task sent through an earlier relay that has had no last report
    Encoder().encode(tasks)   tasks to run; use a new Encoder for each relay
    ["cancel", [TAG, ...]]
    ["withdraw", [TAG, ...]]
    ["forget", [TAG, ...]]    their last reports are safe with you; until then, `adopt` tells them again

At the end of its input the relay lets go: tasks run on, and with none left the pool ends and cleans up.

The modules
-----------
    task, records                         what is sent, and what is written down
    client, links, remains, relay         the manager's end of a pool
    file_stream, stage_server             files to and from a host that shares no folder
    pool, packing, single                 who starts which task when
    runner, execution                     the life of one task
    limits, shortages, memory_kills       its time limits, its waits, and what the kernel did to it
    program, hooks, containers, scratch   its environment and streams
    transfer, clashes, copying, urls      its files
    loop, processes, disks                the operating system
    allocation                            what a Slurm job sees of itself: GPUs, kills for memory, its log
    machine, processor, gpus              the host
"""
