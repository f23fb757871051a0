"""The environment that a DAG's scripts get, and that `getenv` and `$ENV` see."""

import re
from collections.abc import Mapping
from fnmatch import translate

from dagman.graph.model import Dag
from dagman.settings import Options

# What condor_submit_dag lets through unasked.
_ALWAYS = (
    *("CONDOR_CONFIG", "_CONDOR_*", "PATH", "PYTHONPATH", "PERL*", "PEGASUS_*", "TZ", "HOME", "USER", "LANG"),
    *("LC_ALL", "BEARER_TOKEN", "BEARER_TOKEN_FILE", "XDG_RUNTIME_DIR", "ASAN_OPTIONS", "LSAN_OPTIONS"),
)


def manager_environment(
    dag: Dag, options: Options, environ: Mapping[str, str], outer: Mapping[str, str]
) -> dict[str, str]:
    """`environ` is the submitting shell's, and `outer` what this gave for the DAG around a sub-DAG."""
    wanted = re.compile("|".join(map(translate, (*_ALWAYS, *options.include_env, *dag.env_get))))
    taken = {name: value for name, value in environ.items() if options.import_env or wanted.match(name)}
    return {**taken, **outer, **dag.env_set, **options.insert_env}
