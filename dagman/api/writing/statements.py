"""The lines of a DAG file that say what a `NodeSpec` holds."""

from dagman.api.nodes import Pairs
from dagman.api.quoting import dag_path, one_line, vars_value
from dagman.graph.spec import Kind, NodeSpec, Role, Script, Variable

_KEYWORDS = {Kind.JOB: "JOB", Kind.DATA: "DATA", Kind.SUBDAG: "SUBDAG EXTERNAL"}
_NAME = "\0"
_SIDES = {None: "", True: "APPEND ", False: "PREPEND "}


def node_template(spec: NodeSpec, source: str, commands: Pairs) -> list[str]:
    """A node's lines, in pieces to be joined by its name."""
    keyword = _KEYWORDS[spec.kind] if spec.role is Role.NORMAL else spec.role.name
    folder = f" DIR {dag_path(spec.folder)}" if spec.folder else ""
    lines = [f"{keyword} {_NAME} {dag_path(source)}{folder}{' NOOP' * spec.noop}{' DONE' * spec.done}"]
    if commands:
        lines.append(f"VARS {_NAME} APPEND {assignments(commands)}")
    for when, script in (("PRE", spec.pre), ("POST", spec.post), ("HOLD", spec.hold)):
        if script:
            lines.append(_script(when, script))
    if spec.pre_skip is not None:
        lines.append(f"PRE_SKIP {_NAME} {spec.pre_skip}")
    if spec.retries:
        lines.append(f"RETRY {_NAME} {spec.retries}{_clause('UNLESS-EXIT', spec.unless_exit)}")
    if spec.abort_on is not None:
        lines.append(f"ABORT-DAG-ON {_NAME} {spec.abort_on}{_clause('RETURN', spec.abort_return)}")
    if spec.category:
        lines.append(f"CATEGORY {_NAME} {spec.category}")
    if spec.priority:
        lines.append(f"PRIORITY {_NAME} {spec.priority}")
    if tolerance := spec.tolerance:
        manner = {None: "", True: " FAIL-FAST", False: " WAIT"}[tolerance.fail_fast]
        lines.append(f"TOLERANCE {_NAME} {tolerance.amount}{'%' * tolerance.percent}{manner}")
    if spec.save_point:
        lines.append(f"SAVE_POINT_FILE {_NAME} {dag_path(spec.save_point)}")
    return "\n".join([*lines, ""]).split(_NAME)


def assignments(pairs: Pairs) -> str:
    return " ".join([f"{name}={vars_value(one_line(value))}" for name, value in pairs])


def variable_lines(node: str, variables: tuple[Variable, ...]) -> str:
    return "".join(
        [f"VARS {node} {_SIDES[append]}{name}={vars_value(value)}\n" for name, value, append in variables]
    )


def _clause(keyword: str, value: int | None) -> str:
    return "" if value is None else f" {keyword} {value}"


def _script(when: str, script: Script) -> str:
    words = ["SCRIPT"]
    if script.defer_status is not None:
        words.append(f"DEFER {script.defer_status} {script.defer_seconds}")
    if script.debug_file:
        words.append(f"DEBUG {dag_path(script.debug_file)} {script.debug_streams}")
    return " ".join([*words, when, _NAME, dag_path(script.program), *map(one_line, script.arguments)])
