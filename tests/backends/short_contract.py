"""The whole contract, for backends whose login, pool or allocation costs more than most of its tests."""

from dagman.testing import BackendContract

_ON_ONE_BACKEND = (
    BackendContract.test_a_job_starts_and_ends,
    BackendContract.test_exit_codes_and_signals_are_told_apart,
    BackendContract.test_arguments_and_environment_stay_text,
    BackendContract.test_a_failure_carries_the_end_of_stderr,
    BackendContract.test_streams_are_connected,
    BackendContract.test_files_travel_through_a_sandbox,
    BackendContract.test_a_missing_input_holds_the_job,
    BackendContract.test_many_jobs_run_once_each,
    BackendContract.test_cancel_ends_the_whole_tree,
    BackendContract.test_cancel_of_an_ended_launch_says_nothing_more,
    BackendContract.test_withdraw_leaves_a_running_job_alone,
)


class ShortContract(BackendContract):
    def test_all_that_needs_no_new_backend(self, driver, folder):
        for number, test in enumerate(_ON_ONE_BACKEND):
            driver.folder = folder / str(number)
            driver.folder.mkdir()
            test(self, driver)


for _test in _ON_ONE_BACKEND:
    setattr(ShortContract, _test.__name__, None)
