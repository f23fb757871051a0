"""Runs the statements of a description, from the top to its first `queue`."""

import os
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.whole_files import replace_file
from dagman.graph.spec import Inline
from dagman.language.submit import expressions, limits, words
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.context import NodeContext
from dagman.language.submit.macros.definitions import DefinedBy, Definition, Table, declare
from dagman.language.submit.macros.predefined import HTCONDOR_VERSION
from dagman.language.submit.macros.scope import MacroScope
from dagman.language.submit.macros.templates import too_long, with_earlier_value
from dagman.language.submit.sources import Sources, run_program
from dagman.language.submit.syntax import Assignment, Description, Directive, QueueStatement, Statement

_DEFINED = re.compile(r"defined(?:\s+([\w.]*))?", re.I)
_VERSION = re.compile(r"version\s*([<>]=?|[=!]=)\s*([0-9]{1,9}(?:\.[0-9]{1,9}){1,2})", re.I)
_INCLUDE_OPTIONS = re.compile(r"(ifexists?)?\s*(?:(command)(?:\s+into\s+(.+))?)?", re.I)


class FilesAndPrograms:
    """What a description can reach beyond its own text."""

    def __init__(self, warn: Callable[[Problem], None], run_programs: bool) -> None:
        self.sources = Sources()
        self.warn = warn
        self.run_programs = run_programs
        self.skipped_a_program = self.found_no_items = False

    def output_of(self, command: str, context: NodeContext, place: Place) -> str | None:
        """What a command line prints, or None if programs are not to be run."""
        line = command.strip()
        program = words.quoted_words(line) if line.startswith('"') else line.split()
        if not program:
            raise BadValue("no program is named", 'Put a command before the "|".')
        if self.run_programs:
            return run_program(program, context.folder, context.environment, place)
        self.skipped_a_program = True
        return None


@dataclass
class _Branch:
    """An `if` that is still open."""

    place: Place
    decided: bool  # one of its arms has been taken, or it is itself not reached
    active: bool = False
    had_else: bool = False


class DefinitionsAtQueue:
    """The definitions in force at `queue`, for one node."""

    def __init__(
        self, description: Description, source: str, context: NodeContext, external: FilesAndPrograms
    ) -> None:
        self.file = description.file
        self.source = source
        self.table: Table = {}
        self.queue: QueueStatement | None = None
        self.included_files: list[str] = []  # absolute
        self.descriptions = [description]  # and those that it includes
        # Readings of one description with equal paths have equal tables.
        self.path: list[Hashable] = []
        self._external = external
        self._scope = MacroScope(self.table, source, context)
        self._includes = self._included_lines = self._copied = 0
        declare(self.table, context.before, DefinedBy.BEFORE, Place(self.file))
        self._run([description])
        declare(self.table, context.after, DefinedBy.AFTER, Place(self.file))

    def _run(self, files: list[Description]) -> None:
        """Run the last of the files, each of which includes the next."""
        branches: list[_Branch] = []
        statements = iter(files[-1].statements)
        for statement in statements:
            try:
                if isinstance(statement, Directive) and statement.keyword in ("if", "elif", "else", "endif"):
                    self._branch(statement, branches)
                elif branches and not branches[-1].active:
                    continue
                elif isinstance(statement, Assignment):
                    self._assign(statement)
                elif isinstance(statement, Directive):
                    self._direct(statement, files)
                elif isinstance(statement, Problem):
                    raise InvalidInput(statement)
                elif len(files) > 1:
                    raise BadValue('an included file cannot hold "queue"', f"Move it to {self.file}.")
                else:
                    self.queue = statement
                    self._pass_over(statements if not branches else iter(()))
                    return
            except BadValue as error:
                assert statement.place
                raise error.at(statement.place) from None
        if branches:
            raise InvalidInput(Problem('this "if" is never closed', branches[-1].place, 'Add "endif".'))

    def _pass_over(self, rest: Iterator[Statement]) -> None:
        if another := next((statement for statement in rest if isinstance(statement, QueueStatement)), None):
            message = 'only the first "queue" counts in a DAG, so these jobs do not run'
            hint = 'Use one "queue ... from", or give them a node of their own.'
            self._external.warn(Problem(message, another.place, hint, warning=True))

    def _assign(self, statement: Assignment) -> None:
        name, text, place = statement
        hidden = self.table.get(name.lower())
        if hidden and hidden.text is not None:
            if "$(" in text:
                text = with_earlier_value(name, text, hidden.text)
                self._copied += len(text)
                if self._copied > limits.SELF_REFERENCE_CHARACTERS:
                    raise too_long()
            hidden = hidden.hidden
        self.table[name.lower()] = Definition(name, DefinedBy.FILE, place, hidden, text)

    def _branch(self, statement: Directive, branches: list[_Branch]) -> None:
        keyword = statement.keyword
        if keyword == "if":
            branches.append(_Branch(statement.place, decided=bool(branches) and not branches[-1].active))
        elif not branches:
            raise BadValue(f'this "{keyword}" has no "if"', 'Remove it, or add the "if".')
        if keyword == "endif":
            branches.pop()
            return
        branch = branches[-1]
        if branch.had_else:
            raise BadValue(f'"{keyword}" cannot follow "else"', 'Close the "if" with "endif" first.')
        branch.had_else = keyword == "else"
        branch.active = not branch.decided and (branch.had_else or self._holds(statement))
        branch.decided |= branch.active
        self.path.append(branch.active)

    def _holds(self, statement: Directive) -> bool:
        text = self._scope.expand(statement.text, statement.place).strip()
        condition = text.lstrip("! \t")
        negated = text.count("!", 0, len(text) - len(condition)) % 2 == 1
        truth: bool | None
        if found := _DEFINED.fullmatch(condition):
            name = (found[1] or "").lower()
            is_value = name in ("true", "false", "yes", "no") or name.replace(".", "", 1).isdigit()
            truth = is_value or (bool(name) and self._scope.is_defined(name))
        elif found := _VERSION.fullmatch(condition):
            from dagman.language.classad.operators import COMPARISONS

            version = tuple(map(int, found[2].split(".")))
            truth = COMPARISONS[found[1]](HTCONDOR_VERSION[: len(version)], version)
        elif (truth := bool(condition) and expressions.maybe_boolean(condition)) is None:
            hint = 'Write "defined NAME", "version >= 24.0", or something that expands to true or false.'
            raise BadValue.quoting(condition, "is not a condition", hint).expanded_from(statement.text)
        return truth != negated

    def _direct(self, statement: Directive, files: list[Description]) -> None:
        text = self._scope.expand(statement.text, statement.place)
        if statement.keyword == "error":
            raise BadValue(text or "the description refuses to run", "This message is the description's own.")
        if statement.keyword == "warning":
            self._external.warn(Problem(text, statement.place, warning=True))
        else:
            self._include(text, statement, files)

    def _include(self, target: str, statement: Directive, files: list[Description]) -> None:
        self._includes += 1
        if self._includes > limits.INCLUDES or len(files) > limits.INCLUDE_DEPTH:
            message = f"more than {limits.INCLUDES:,} includes, or more than {limits.INCLUDE_DEPTH} deep"
            circle = " -> ".join(one.file for one in files[:4])
            raise BadValue(message, f"Look for a file that includes itself: {circle} ...")
        included = self._included(target, statement)
        self.path.append(included)
        if included:
            self._included_lines += len(included.statements)
            if self._included_lines > limits.LINES:
                raise BadValue(f"more than {limits.LINES:,} lines are included", "Include each file once.")
            self.descriptions.append(included)
            self._run([*files, included])

    def _included(self, target: str, statement: Directive) -> Description | None:
        place, context, sources = statement.place, self._scope.context, self._external.sources
        options = _INCLUDE_OPTIONS.fullmatch(self._scope.expand(statement.options, place))
        if not options:
            hint = 'Write "include : FILE", "include ifexist : FILE" or "include command : PROGRAM".'
            raise BadValue(f'include has no option "{statement.options[:60]}"', hint)
        optional, is_command, saved = options.groups()
        if not is_command and not target.endswith("|"):
            if optional and not os.path.exists(os.path.join(context.folder, target)):
                return None
            self.included_files.append(os.path.join(context.folder, target))
            return sources.load(target, context.folder, place)
        if saved and os.path.exists(os.path.join(context.folder, saved)):
            return sources.load(saved, context.folder, place)
        text = self._external.output_of(target.removesuffix("|"), context, place)
        if text is None:
            return None
        if saved:
            _save(text, os.path.join(context.folder, saved))
        return sources.parse(Inline(text, f"the output of {target.split()[0]}", 1))


def _save(text: str, path: str) -> None:
    try:
        replace_file(path, [text], many_writers=True)
    except OSError as error:
        raise BadValue(f"cannot write {path}: {error.strerror}", "Check its folder.") from None
