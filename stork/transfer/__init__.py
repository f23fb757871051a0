"""Moving one file, once. Queueing, retries and limits are the caller's.

    with DriverCache(read_site(folder)) as drivers:
        for source, destination, *_ in expand(drivers, Url.parse(here), Url.parse(there), recursive=True):
            result = FileCopy(drivers, source, destination, CopyOptions(), tag="request 7").run()
            failures = make_durable([result])

Every call blocks, may come from any thread, ends by itself if a server goes silent, and fails with a
class from `dagman.common.transfer_errors`.
"""
