"""Reading the lines of one file into a scope."""

import os
from collections.abc import Callable, Iterator
from itertools import chain

from dagman.common.problems import InvalidInput, Place, Problem, nearest
from dagman.graph.spec import Inline, Kind, NodeSpec, Role
from dagman.language.dag import extras, limits, settings
from dagman.language.dag.lines import is_comment, read_blocks
from dagman.language.dag.reading import DagReading
from dagman.language.dag.scope import ALL_NODES, RESERVED, DagScope, Fields
from dagman.language.dag.variables import is_sound, read_assignments
from dagman.language.dag.words import USAGE, DagLine

_NODE_COMMANDS = {
    "JOB": NodeSpec(),
    "NODE": NodeSpec(),
    "DATA": NodeSpec(Kind.DATA),
    "SUBDAG": NodeSpec(Kind.SUBDAG),
    "FINAL": NodeSpec(role=Role.FINAL),
    "SERVICE": NodeSpec(role=Role.SERVICE),
    "PROVISIONER": NodeSpec(role=Role.PROVISIONER),
}
_JOB, _VARS, _PARENT, _CHILD = (
    {word, word.lower(), word.title()} for word in ("JOB", "VARS", "PARENT", "CHILD")
)
_MOST_REMEMBERED = 10_000


class FileReader:
    """Most lines of a large DAG repeat an earlier one but for the node's name. Those take a short way in `read`,
    and whatever is new, rare or wrong takes the long way through `DagLine`."""

    def __init__(
        self, reading: DagReading, scope: DagScope, path: str, name: str, includers: tuple[str, ...] = ()
    ) -> None:
        self._reading, self._scope, self._graph = reading, scope, scope.graph
        self._path, self._name = path, name
        self._includers = (*includers, os.path.realpath(path))
        self._folder = os.path.normpath(os.path.join(reading.dag.folder, scope.folder))
        self._lines: Iterator[tuple[int, str]] = iter(())
        self._declarations: dict[str, tuple[str, NodeSpec]] = {}  # by what follows the name on a JOB line
        self._changes: dict[tuple[str, str], Fields] = {}  # by the command, and what follows the name

    def read(self, asker: Place | None) -> None:
        self._reading.count_file(asker)
        scope, graph, variables = self._scope, self._graph, self._scope.variables
        graph.files.append((len(graph.names), self._name))
        nodes, others, prefix, declarations = scope.nodes, scope.others, scope.prefix, self._declarations
        names, index, tails, heads = graph.names, graph.index, graph.tails, graph.heads
        specs, sources, lines = graph.specs, graph.sources, graph.lines
        texts, owners = variables.recent, variables.owners
        self._lines = enumerate(chain.from_iterable(self._blocks(asker)), 1)
        for number, text in self._lines:
            words = text.split(None, 2)
            try:
                command, name, rest = words
                if command in _JOB:
                    source, spec = declarations[rest]
                    is_allowed = not (name in others or "+" in name or name.upper() in RESERVED)
                    if is_allowed and nodes.setdefault(name, node := len(names)) == node:
                        if prefix:
                            index[name := prefix + name] = node
                        names.append(name)
                        sources.append(source)
                        specs.append(spec)
                        lines.append(number)
                        continue
                elif command in _VARS:
                    if is_sound(rest):
                        owners.append(nodes[name] + 1)
                        texts.append(rest)
                        continue
                elif command in _PARENT:
                    more = rest.split()
                    if more[-2] in _CHILD and len(more) <= 3:
                        parent, child = nodes[name], nodes[more[-1]]
                        if len(more) == 3:
                            tails.append(nodes[more[0]])
                            heads.append(child)
                        tails.append(parent)
                        heads.append(child)
                        continue
                elif scope.change_at_once(name, self._changes[command, rest]):
                    continue
            except (ValueError, LookupError):
                pass  # too few words, or one that is new
            if words and not is_comment(words[0]):
                self._reading.attempt(self._command, line := DagLine(self._name, number, text))
                for warning in line.warnings:
                    self._reading.warn(warning)

    def _blocks(self, asker: Place | None) -> Iterator[list[str]]:
        for block in read_blocks(self._path, self._name, asker):
            yield block
            self._scope.variables.pack()
            self._reading.check_size(len(self._graph.names), Place(self._name))
            for remembered in (self._declarations, self._changes):
                if len(remembered) > _MOST_REMEMBERED:
                    remembered.clear()

    def _command(self, line: DagLine) -> None:
        command = line.command
        if command in _NODE_COMMANDS:
            self._declare(line)
        elif command in settings.COMMANDS:
            self._change(line)
        elif command in _OTHER_COMMANDS:
            _OTHER_COMMANDS[command](self, line)
        elif command not in extras.READERS:
            guess = nearest(command, USAGE)
            hint = (
                f"Did you mean {USAGE[guess].split()[0]}?"
                if guess
                else "Is this a DAG file? A comment begins with #."
            )
            raise line.error(f'"{line.text.split()[0][:60]}" is not a DAG command', hint)
        elif self._scope.outer or (command in extras.OUTERMOST_ONLY and len(self._includers) > 1):
            message = f"{command} has no effect in {'a splice' if self._scope.outer else 'an included file'}"
            self._reading.warn(Problem(message, line.place, "Move it to the DAG's own file.", warning=True))
        else:
            extras.READERS[command](self._reading.dag, line, self._folder)

    def _declare(self, line: DagLine) -> None:
        scope, graph, spec = self._scope, self._graph, _NODE_COMMANDS[line.command]
        if spec.kind is Kind.SUBDAG:
            line.keyword(("EXTERNAL",), required=True)
        name = line.word("the node's name")
        source: str | Inline = ""
        try:
            source = line.path("the node's file")
            options = line
            if spec.kind is Kind.JOB and (closer := _closer(line, source)):
                source, options = self._inline(line, closer)
            spec = self._reading.shared(_with_options(spec._replace(folder=scope.folder), options))
            if line.command == "JOB" and isinstance(source, str):
                self._declarations[line.text.split(None, 2)[2]] = source, spec
        except InvalidInput as error:
            # The node is declared all the same, so that its other lines give no errors.
            self._reading.report(*error.problems)
        line.point_at(name)
        scope.check_new(line, name)
        node = len(graph.names)
        if spec.role is Role.NORMAL:
            scope.nodes[name] = graph.index[scope.prefix + name] = node
        else:
            scope.others[name] = node
        graph.names.append(scope.prefix + name)
        graph.sources.append(source)
        graph.specs.append(spec)
        graph.lines.append(line.number)
        if spec.role is not Role.NORMAL:
            self._note_special(line, node, spec.role)

    def _note_special(self, line: DagLine, node: int, role: Role) -> None:
        graph = self._graph
        graph.special.append(node)
        if role is Role.SERVICE:
            if self._scope.outer:
                graph.specs[node] = graph.specs[node]._replace(done=True)
                message = "a SERVICE node in a splice does not run"
                self._reading.warn(Problem(message, line.place, "Move it to the outer DAG.", warning=True))
            return
        if self._scope.outer:
            raise line.error(f"a splice cannot hold a {role.name} node", "Move it to the outer DAG.")
        if (first := graph.with_role(role)[0]) != node:
            raise line.error(
                f'a DAG has one {role.name} node, and this one has "{graph.names[first]}"', "Merge the two."
            )

    def _inline(self, opener: DagLine, closer: str) -> tuple[Inline, DagLine]:
        """The description, and its last line, where the node's options stand."""
        body: list[str] = []
        for number, text in self._lines:
            if text.split(None, 1)[:1] == [closer]:
                last = DagLine(self._name, number, text)
                last.command = opener.command
                return Inline("\n".join(body), self._name, opener.number + 1), last
            body.append("#" if is_comment(text) else text)
        raise opener.error("this description is never closed", f"End it with a line that holds {closer}.")

    def _description(self, line: DagLine) -> None:
        name = line.word("the description's name")
        if not (closer := _closer(line, line.word("the opening brace"))):
            raise line.error("expected { or @=tag")
        description, last = self._inline(line, closer)
        last.end()
        if (earlier := self._reading.descriptions.get(name)) and earlier.text != description.text:
            line.point_at(name)
            message = (
                f'"{name}" is described at {earlier.file}:{earlier.first_line - 1} too, and this one wins'
            )
            self._reading.warn(Problem(message, line.place, "Give one of them another name.", warning=True))
        self._reading.descriptions[name] = description

    def _change(self, line: DagLine) -> None:
        change = settings.read_change(line, self._scope.category_prefix)
        change = change._replace(fields=self._reading.shared(change.fields))
        self._scope.change(line, change)
        words = line.text.split(None, 2)
        if len(words) == 3 and line.command != "SCRIPT":
            self._changes[words[0], words[2]] = change.fields

    def _variables(self, line: DagLine) -> None:
        scope = self._scope
        name, text = line.word("the node's name"), read_assignments(line)
        number = scope.variables.add(text)
        if name.upper() == ALL_NODES:
            scope.shared_variables[text] = number
        else:
            scope.deferred.append(lambda: scope.variables.assign(number, scope.node(line, name)))

    def _edges(self, line: DagLine) -> None:
        scope, weak = self._scope, line.command == "WEAK"
        if weak:
            line.keyword(("PARENT",), required=True)
        names = line.rest().split()
        middle = next((at for at, word in enumerate(names) if word.upper() == "CHILD"), None)
        if middle is None:
            raise line.error("CHILD is missing")
        parents, children = names[:middle], names[middle + 1 :]
        if not (parents and children):
            raise line.error(f"the {'children' if parents else 'parents'} are missing")
        try:
            ends = [[scope.nodes[name] for name in side] for side in (parents, children)]
        except KeyError:
            scope.deferred.append(lambda: scope.connect(line, parents, children, weak=weak))
        else:
            self._graph.connect(*ends, weak=weak)

    def _splice(self, line: DagLine) -> None:
        outer, name = self._scope, line.word("the splice's name")
        outer.check_new(line, name)
        file = line.path("the splice's file")
        folder = (
            os.path.join(outer.folder, line.path("the folder")) if line.keyword(("DIR",)) else outer.folder
        )
        line.end()
        line.point_at(file)
        inner = outer.others[name] = DagScope(
            self._graph, outer.variables, file, folder, f"{outer.prefix}{name}+"
        )
        inner.outer, inner.opener, inner.category_prefix = outer, line, f"{outer.category_prefix}{name}+"

    def _include(self, line: DagLine) -> None:
        file = line.path("the file")
        place, path = line.place, os.path.join(self._folder, file)
        included = FileReader(
            self._reading, self._scope, path, os.path.join(self._scope.folder, file), self._includers
        )
        if included._includers[-1] in self._includers:
            raise line.error(f"{file} includes itself", "Remove this line.")
        if len(self._includers) > limits.INCLUDE_DEPTH:
            raise line.error(
                f"INCLUDE is nested more than {limits.INCLUDE_DEPTH} deep", "Include the files side by side."
            )
        line.end()
        try:
            included.read(place)
        finally:
            self._graph.files.append((len(self._graph.names), self._name))

    def _connect(self, line: DagLine) -> None:
        first, second = line.word("the first splice"), line.word("the second splice")
        line.end()
        self._scope.deferred.append(lambda: self._scope.connect_pins(line, first, second))

    def _pin(self, line: DagLine) -> None:
        scope, name = self._scope, line.word("the node's name")
        nodes = scope.pins[line.command].setdefault(line.integer("the pin's number", 1), [])
        line.end()
        scope.deferred.append(lambda: nodes.append(scope.node(line, name)))

    def _max_jobs(self, line: DagLine) -> None:
        category = settings.read_category(line, self._scope.category_prefix)
        self._scope.limits[category] = line.integer("the limit", 0)
        line.end()

    def _reject(self, line: DagLine) -> None:
        raise line.error("this DAG file is marked as not to be run", "Remove this line if it should run.")


_OTHER_COMMANDS: dict[str, Callable[[FileReader, DagLine], None]] = {
    "SUBMIT_DESCRIPTION": FileReader._description,
    "VARS": FileReader._variables,
    "PARENT": FileReader._edges,
    "WEAK": FileReader._edges,
    "SPLICE": FileReader._splice,
    "INCLUDE": FileReader._include,
    "CONNECT": FileReader._connect,
    "PIN_IN": FileReader._pin,
    "PIN_OUT": FileReader._pin,
    "MAXJOBS": FileReader._max_jobs,
    "REJECT": FileReader._reject,
}


def _closer(line: DagLine, word: str) -> str | None:
    """What ends the description that this word opens, if it opens one."""
    if word == "@=":
        raise line.error("the tag after @= is missing", "Write @=end, and close the description with @end.")
    return "}" if word.startswith("{") else f"@{word[2:]}" if word.startswith("@=") else None


def _with_options(spec: NodeSpec, line: DagLine) -> NodeSpec:
    outer_folder = spec.folder
    while word := line.keyword(("DIR", "NOOP", "DONE")):
        if word == "DIR":
            spec = spec._replace(folder=os.path.join(outer_folder, line.path("the folder")))
        elif word == "NOOP":
            spec = spec._replace(noop=True)
        elif spec.role is not Role.FINAL:  # which always runs
            spec = spec._replace(done=True)
    return spec
