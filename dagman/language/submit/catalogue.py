"""Every submit command, and what becomes of it. docs/reference/submit-files.md lists those that matter to users."""

from enum import Enum
from functools import lru_cache


class Treatment(Enum):
    RUN = "run"
    PASSED_ON = "passed on"  # tunes a pool; elsewhere the job means the same without it
    NO_EFFECT = "accepted without effect"  # passed on too, but elsewhere the user would miss it: warn
    ONLY_HTCONDOR = "an error"  # passed on, and elsewhere an error, since the result would differ without it
    REFUSED = "refused"  # belongs to a universe that only HTCondor runs


# Each command that is run, then its other spellings. `my.` marks an attribute that overrides it.
_RUN = """
    executable
    arguments args
    arguments2
    shell
    environment env
    environment2
    getenv get_env
    input stdin
    output stdout
    error stderr
    log userlog
    initialdir iwd initial_dir job_iwd
    universe jobuniverse
    priority jobprio prio my.jobprio
    batch_name jobbatchname
    request_cpus requestcpus my.requestcpus
    request_memory requestmemory my.requestmemory
    request_disk requestdisk my.requestdisk
    request_gpus requestgpus my.requestgpus
    require_gpus requiregpus my.requiregpus
    gpus_minimum_capability gpusmincapability
    gpus_maximum_capability gpusmaxcapability
    gpus_minimum_memory gpusminmemory
    gpus_minimum_runtime gpusminruntime
    retry_request_memory
    retry_request_memory_increase
    retry_request_memory_max
    retry_request_disk
    requirements
    should_transfer_files shouldtransferfiles
    when_to_transfer_output whentotransferoutput
    transfer_executable transferexecutable
    transfer_input_files transferinputfiles my.transferinput
    transfer_common_input_files transfer_common_input commoninputfiles my.commoninputfiles
    transfer_output_files transferoutputfiles my.transferoutput
    transfer_output_remaps transferoutputremaps my.transferoutputremaps
    transfer_checkpoint_files transfercheckpoint
    checkpoint_destination checkpointdestination my.checkpointdestination
    transfer_plugins transferplugins my.transferplugins
    public_input_files publicinputfiles
    output_destination outputdestination
    output_directory outputdirectory
    preserve_relative_paths preserverelativepaths
    stream_output streamout
    stream_error streamerr
    checkpoint_exit_code successcheckpointexitcode my.successcheckpointexitcode
    allowed_execute_duration allowedexecuteduration my.allowedexecuteduration
    allowed_job_duration allowedjobduration my.allowedjobduration
    max_retries jobmaxretries
    max_materialize jobmaterializelimit
    max_idle materialize_max_idle jobmaterializemaxidle
    retry_until
    success_exit_code jobsuccessexitcode
    hold
    on_exit_hold onexithold
    on_exit_hold_reason onexitholdreason
    on_exit_hold_subcode onexitholdsubcode
    on_exit_remove onexitremove
    periodic_hold periodichold
    periodic_hold_reason periodicholdreason
    periodic_hold_subcode periodicholdsubcode
    periodic_release periodicrelease
    periodic_remove periodicremove
    deferral_time deferraltime
    deferral_window deferralwindow cron_window cronwindow
    cron_minute cronminute
    cron_hour cronhour
    cron_day_of_month crondayofmonth
    cron_month cronmonth
    cron_day_of_week crondayofweek
    noop_job isnoopjob
    noop_job_exit_code noopjobexitcode
    noop_job_exit_signal noopjobexitsignal
    kill_sig killsig
    remove_kill_sig removekillsig
    kill_sig_timeout killsigtimeout
    job_max_vacate_time jobmaxvacatetime
    container_image containerimage
    docker_image dockerimage
    container_target_dir containertargetdir
    want_io_proxy wantioproxy
    dag_backend
    dag_mirror_folder
    dag_expected_outputs
    dag_inputs
    dag_possible_inputs
    dag_outputs
    dag_temporary_files
    dag_value_file
    dag_programs
    dag_command
    dag_parameters
    skip_if_dataflow skipifdataflow
    dag_fork_server
"""
_PASSED_ON = """
    accounting_group accounting_group_user allow_arguments_v1 allow_environment_v1 append_files
    batch_extra_submit_args batch_id batch_project batch_queue batch_runtime buffer_block_size buffer_files
    buffer_size compress_files container_is_common copy_to_spool core_size cron_prep_time dagman_job_id
    dagman_log deferral_prep_time description disk_usage dont_encrypt_input_files dont_encrypt_output_files
    email_attributes fetch_files file_remaps image_size job_ad_information_attrs job_lease_duration
    job_machine_attrs job_machine_attrs_history_length jobset keep_claim_idle leave_in_queue load_profile
    local_files match_list_length max_job_retirement_time memory_usage
    next_job_start_delay nice_user notification notify_user project_name rank rendezvousdir run_as_owner
    skip_filechecks starter_debug starter_log stream_input submit_event_notes submit_event_notes_attrs
    submit_event_user_notes transfer_container transfer_error transfer_input transfer_output
    ulog_execute_attrs want_graceful_removal
"""
_NO_EFFECT = """
    aws_access_key_id_file aws_region aws_secret_access_key_file concurrency_limits concurrency_limits_expr
    cuda_version delegate_job_gsi_credentials_lifetime docker_network_type docker_pull_policy
    docker_send_credentials encrypt_execute_directory encrypt_input_files encrypt_output_files
    erase_output_and_error_on_restart gs_access_key_id_file gs_secret_access_key_file hold_kill_sig
    max_transfer_input_mb max_transfer_output_mb on_evict_checks periodic_vacate s3_access_key_id_file
    s3_secret_access_key_file scitokens_file send_credential stack_size use_oauth_services use_scitokens
    use_x509userproxy want_job_networking x509userproxy
    request_* *_container_port *_oauth_permissions* *_oauth_resource*
"""
_ONLY_HTCONDOR = """
    container_service_names docker_override_entrypoint exit_requirements log_xml manifest manifest_dir
    mount_under_scratch primary_unix_group remote_initialdir suspend_job_at_exec tool_daemon_*
    my.cmd my.iwd my.in my.out my.err
"""
_REFUSED = """
    grid_resource jar_files java_vm_args machine_count parallel_script_shadow parallel_script_starter wantnametag
    arc_* azure_* cloud_label_* ec2_* gce_* vm_* xen_*
"""
# Further spellings of the commands that are not run, where one is not just the name without its underscores.
_OTHER_SPELLINGS = {
    "acctgroupuser": "accounting_group_user",
    "dagmannodeslog": "dagman_log",
    "dontappend": "erase_output_and_error_on_restart",
    "java_vm_arguments": "java_vm_args",
    "java_vm_arguments2": "java_vm_args",
    "jobbatchid": "batch_id",
    "jobdescription": "description",
    "jobnotification": "notification",
    "jobsetname": "jobset",
    "jobstarterdebug": "starter_debug",
    "jobstarterlog": "starter_log",
    "lastmatchlistlength": "match_list_length",
    "leavejobinqueue": "leave_in_queue",
    "manifestdesired": "manifest",
    "node_count": "machine_count",
    "nodecount": "machine_count",
    "preferences": "rank",
    "remoteiwd": "remote_initialdir",
    "streamin": "stream_input",
    "tooldaemoncmd": "tool_daemon_*",
    "transfererr": "transfer_error",
    "transferin": "transfer_input",
    "transferout": "transfer_output",
    "transformonevict": "on_evict_checks",
    "use_scitoken": "use_scitokens",
    "userlogexecuteeventattrs": "ulog_execute_attrs",
    "userlogusexml": "log_xml",
}

_SPELLINGS = [line.split() for line in _RUN.strip().splitlines()]

# Each spelling of a command that is run: the command, and its rank (the lowest wins).
ALIASES = {
    name: (names[0], -1 if name.startswith("my.") else rank)
    for names in _SPELLINGS
    for rank, name in enumerate(names)
}
COMMANDS = {
    **{names[0]: Treatment.RUN for names in _SPELLINGS},
    **dict.fromkeys(_PASSED_ON.split(), Treatment.PASSED_ON),
    **dict.fromkeys(_NO_EFFECT.split(), Treatment.NO_EFFECT),
    **dict.fromkeys(_ONLY_HTCONDOR.split(), Treatment.ONLY_HTCONDOR),
    **dict.fromkeys(_REFUSED.split(), Treatment.REFUSED),
}
# A command may be spelled as its attribute, which is mostly its name without the underscores.
_BY_ATTRIBUTE = {
    name.replace("_", ""): treated for name, treated in COMMANDS.items() if treated != Treatment.RUN
} | {spelling: COMMANDS[name] for spelling, name in _OTHER_SPELLINGS.items()}
_FAMILIES = [name for name in COMMANDS if "*" in name]


@lru_cache(maxsize=1024)
def treatment(name: str) -> Treatment | None:
    """What becomes of a lower-case name, or None if it is only a macro."""
    if name in ALIASES:
        return Treatment.RUN
    if treated := COMMANDS.get(name) or _BY_ATTRIBUTE.get(name):
        return treated
    for family in _FAMILIES:
        stem = family.strip("*")
        if stem in name if family[0] == "*" else name.startswith(stem):
            return COMMANDS[family]
    return None
