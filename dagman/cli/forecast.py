"""`dag submit --dry-run`."""

import os
import sys

from dagman.cli.common import print_json, print_lines
from dagman.common.problems import printable
from dagman.settings import Options
from dagman.views.forecasting.forecast import forecast, forecast_lines

_MOST_WARNINGS = 5


def show_forecast(options: Options, as_json: bool) -> int:
    """Returns the exit code: 1 if the DAG could not finish even if every job succeeded."""
    result, problems = forecast(options, os.getcwd())
    for problem in problems[:_MOST_WARNINGS]:
        hint = "Its node counts as one job. That is fine if an earlier node or a PRE script writes the file."
        print(problem._replace(warning=True, hint=hint), file=sys.stderr)
    if as_json:
        print_json(result)
    else:
        print_lines(map(printable, forecast_lines(result)))
    return int(result["would_not_run"] > 0)
