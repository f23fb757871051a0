"""Slurm: each launch is a batch job, or a task of a job array, whose script runs the worker.

What a job did is told by the records that the worker leaves in the run's folder. Slurm is asked only for
what they cannot tell: why a job waits, that it is over, and who ended it.

    backend      the contract, and the pace of work
    settings     the table of dagman.toml
    options      from a job to the options of sbatch
    gpus         those among them that ask for GPUs
    spool        the files that the manager and the jobs share
    tickets      what is known of each launch
    submitter    when, and in what arrays, launches go to sbatch
    watcher      from records and squeue to events
    outcomes     the last event of each launch
    verdicts     what Slurm's states and reasons mean
    refusals     which of its errors will pass
    canceller    ending jobs
    commands     running Slurm's commands, and reading their output
"""
