"""Adding the nodes that call Python functions: one call, one for each item, or one that writes a sub-DAG."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from operator import itemgetter
from typing import Any, TypeAlias

from dagman.api.building.builder import Builder
from dagman.api.building.conda import with_environment
from dagman.api.building.names import adds_nothing_to_a_name, check_name, describe_call, function_name
from dagman.api.building.options import (
    DEFAULT_SETTINGS,
    ON_THIS_MACHINE,
    JobOptions,
    Paths,
    paths_from,
    settings_from,
)
from dagman.api.building.temporary import with_temporary
from dagman.api.errors import refusal
from dagman.api.functions.calls import Call, CallFreezer
from dagman.api.nodes import After, Expansion, Node, NodeItem, NodeSettings
from dagman.common.problems import nearest
from dagman.graph.spec import NodeSpec, Role

PathsByItem: TypeAlias = Paths | Callable[[Any], Paths]

_NOT_FOR_PASSING_ON = ("request_cpus", "request_gpus", "output", "error", "transfer_output_files")


class CallAdder:
    def __init__(self, builder: Builder) -> None:
        self._builder, self._freezer = builder, CallFreezer()

    def add(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        settings: NodeSettings,
        name: str | None,
        after: After,
        inputs: Paths,
        outputs: Paths,
        label: tuple[str, Sequence[object]] | None = None,
    ) -> Node:
        """`label` has the start of the default name and the arguments to show in it, if not the call's own."""
        builder = self._builder
        call, after = self._freeze(function, args, kwargs, after)
        if name is None:
            start, shown = label or (function_name(function), [*args, *kwargs.values()])
            text, data = describe_call(start, function, shown, call)
            name = builder.default_name(text, call, settings, data)
        if settings.conda:
            after, inputs = with_environment(builder, settings.conda, after, inputs)
        return builder.add(call, settings, name, after, inputs, outputs)

    def add_map(
        self,
        function: Callable[..., object],
        items: Iterable[object],
        kwargs: Mapping[str, object],
        settings: NodeSettings,
        name: str | None,
        after: After,
        inputs: PathsByItem,
        outputs: PathsByItem,
        name_of_list: str | None = None,
        temporary: PathsByItem | bool = False,
    ) -> Node:
        if name is not None:
            check_name(name, "node")
        after, start = self._builder.find_all(after), name or function_name(function)
        inputs = inputs if callable(inputs) else paths_from(inputs)
        calls = []
        for item in sorted(items, key=repr) if isinstance(items, Set) else items:
            reads, makes = (each(item) if callable(each) else each for each in (inputs, outputs))
            shown = [*(item if isinstance(item, tuple) else [item]), *kwargs.values()]
            # For an item such as None or "/", the call would take the name that is meant for the list.
            label = f"{start} item" if name and adds_nothing_to_a_name(shown) else start, shown
            calls.append(self.add(function, [item], kwargs, settings, None, after, reads, makes, label))
            if temporary:
                with_temporary(calls[-1], temporary(item) if callable(temporary) else temporary)
        name, label = name_of_list or name, (f"map {start}", [])
        listed = self.add(
            list, [calls], {}, _to_read_values_of(settings), name, () if calls else after, (), (), label
        )
        listed.passes_values_on = True
        return listed

    def add_expansion(
        self,
        expander: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        settings: NodeSettings,
        name: str | None,
        after: After,
        inputs: Paths,
        outputs: Paths,
        label: str,
    ) -> Node:
        """Two nodes: NAME.expand calls `expander`, which writes a sub-DAG, and NAME runs that.

        The default name is `label` without the arguments, since the inner nodes' results are stored under it."""
        call, after = self._freeze(expander, args, kwargs, after)
        if name is None:
            name = self._builder.default_name(label, call, DEFAULT_SETTINGS)
        check_name(name, "node")
        spec = NodeSpec(priority=settings.spec.priority, noop=settings.spec.noop)
        writing = ON_THIS_MACHINE._replace(spec=spec, expands=True)
        writer = self._builder.add(call, writing, f"{name}.expand", after, inputs, ())
        return self._builder.add(Expansion(writer), settings, name, writer, (), outputs)

    def add_value_node(self, name: str) -> None:
        """Hand the value of the last node on under a name that the outer workflow knows."""
        nodes = self._builder.nodes
        if name not in nodes:
            last = next(
                (each for each in reversed(nodes.values()) if each.settings.spec.role is Role.NORMAL), None
            )
            is_call = last is not None and isinstance(last.work, Call)
            settings = _to_read_values_of(last.settings) if last and is_call else DEFAULT_SETTINGS
            self.add(itemgetter(0), [[last]], {}, settings, name, (), (), ()).passes_values_on = True

    def _freeze(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        after: After,
    ) -> tuple[Call, After]:
        """The call, and all that it waits for."""
        call, find = self._freezer.call(function, args, kwargs), self._builder.find
        if given := call.nodes:
            if (own := list(map(find, given))) != given:
                call = call.with_nodes(find)
            after = [after, own] if type(after) is NodeItem or after else own
        return call, after


def call_settings(options: Mapping[str, Any]) -> NodeSettings:
    for unknown in options.keys() - JobOptions.__optional_keys__:
        if not nearest(unknown, JobOptions.__optional_keys__):
            hint = f'If it is for the function, write kwargs={{"{unknown}": ...}}.'
            raise refusal(f'there is no option "{unknown}"', hint)
    return settings_from(options)


def check_function(function: object) -> None:
    if not callable(function):
        raise refusal(f"{function!r:.60} is not a function", "Give the function itself, without calling it.")


def check_map(function: object, items: object, outputs: PathsByItem) -> None:
    check_function(function)
    if isinstance(items, str | bytes):
        raise refusal(
            "the items of map cannot be a text", "Split it first, as in wf.python(str.split, node)."
        )
    if not isinstance(items, Iterable | Node | NodeItem):
        raise refusal(f"the items of map must be a list or the like, not {items!r:.60}")
    if outputs and not callable(outputs):
        hint = 'Give a function of the item, as in outputs=lambda item: f"out/{item}.txt".'
        raise refusal("the calls of map cannot all make the same outputs", hint)


def _to_read_values_of(settings: NodeSettings) -> NodeSettings:
    """For a node that only passes values on. It needs the libraries that made them, but not their GPUs, limits or
    scripts. Other submit commands stay, since a site may refuse a job without its account or partition."""
    if settings is DEFAULT_SETTINGS:
        return settings
    commands = tuple(pair for pair in settings.commands if pair[0].lower() not in _NOT_FOR_PASSING_ON)
    spec = NodeSpec(priority=settings.spec.priority, retries=settings.spec.retries)
    return settings._replace(spec=spec, commands=commands)
