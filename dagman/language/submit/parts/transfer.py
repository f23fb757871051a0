"""The part of a job that says whether it gets a sandbox, and what travels."""

from collections.abc import Callable

from dagman.job import Transfer
from dagman.language.submit import expressions, words
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.parts import program
from dagman.language.submit.parts.draft import Draft


def _one_of(*choices: str, **synonyms: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        word = words.unquoted(text).upper()
        if word not in choices and word not in synonyms:
            raise BadValue.quoting(text, "is not one of its values", f"Write {' or '.join(choices)}.")
        return synonyms.get(word, word)

    return convert


_WHETHER = _one_of("YES", "NO", "IF_NEEDED", TRUE="YES", FALSE="NO")
_WHEN = _one_of("ON_EXIT", "ON_EXIT_OR_EVICT", "ON_SUCCESS", NEVER="")


def _plugins(text: str) -> tuple[tuple[str, str], ...]:
    """`a,b = one.py; c = two.py` gives each scheme with its program."""
    plugins: dict[str, str] = {}
    for entry in filter(str.strip, words.unquoted(text).split(";")):
        schemes, _, path = entry.partition("=")
        if not (path.strip() and words.file_list(schemes)):
            raise BadValue.quoting(
                entry.strip(), "is not SCHEME=PROGRAM", "Write it as in tar,zip=unpack.py; box=box.sh."
            )
        plugins |= dict.fromkeys(words.file_list(schemes.lower()), path.strip())
    return tuple(plugins.items())


def transfer(draft: Draft) -> Transfer:
    whether = draft.read("should_transfer_files", _WHETHER)
    when = draft.read("when_to_transfer_output", _WHEN)
    inputs = draft.read("transfer_input_files", words.file_list) or ()
    common = draft.read("transfer_common_input_files", words.file_list) or ()
    if common:
        inputs = tuple(dict.fromkeys((*common, *inputs)))
    outputs = draft.read("transfer_output_files", words.file_list)
    if whether == "NO" and (inputs or outputs or when):
        other = "transfer_input_files" if inputs else "transfer_output_files" if outputs else None
        message = f"should_transfer_files = NO contradicts {other or 'when_to_transfer_output'}"
        raise draft.fault("should_transfer_files", message, "Remove one of the two.")
    if whether == "IF_NEEDED" and when == "ON_EXIT_OR_EVICT":
        message = "should_transfer_files = IF_NEEDED contradicts when_to_transfer_output = ON_EXIT_OR_EVICT"
        raise draft.fault("should_transfer_files", message, "Write YES, or ON_EXIT.")
    if draft.part(program.universe) in ("local", "scheduler"):
        return Transfer()
    inputs += draft.read("public_input_files", words.file_list) or ()
    if plugins := draft.read("transfer_plugins", _plugins) or ():
        inputs = tuple(dict.fromkeys((*(path for _, path in plugins), *inputs)))
    remaps = draft.read("transfer_output_remaps", words.remaps) or ()
    destination = words.unquoted(draft.text("output_destination")) or None
    if directory := words.unquoted(draft.text("output_directory")):
        if destination:
            message = "output_directory contradicts output_destination"
            raise draft.fault("output_directory", message, "Remove one of the two.")
        destination = directory
    if not whether and when == "ON_EXIT_OR_EVICT":
        whether = "YES"
    checkpoint_destination = words.unquoted(draft.text("checkpoint_destination")) or None
    names_files = bool(inputs or outputs is not None or remaps or destination or checkpoint_destination)
    success = draft.read("success_exit_code", expressions.integer) or 0
    mirrors = bool(draft.read("dag_mirror_folder", expressions.boolean))
    return Transfer(
        sandbox=_has_sandbox(whether, names_files, draft.form.transfer_mode),
        executable=draft.part(program.transfers_executable),
        inputs=inputs,
        outputs=outputs,
        remaps=remaps,
        destination=destination,
        streams_stay=bool(directory),
        mirrors_folder=mirrors,
        preserve_paths=mirrors or bool(draft.read("preserve_relative_paths", expressions.boolean)),
        only_on_exit_code=success if when == "ON_SUCCESS" else None,
        checkpoint_files=draft.read("transfer_checkpoint_files", words.file_list),
        checkpoint_destination=checkpoint_destination,
        common_inputs=common,
        plugins=plugins,
        saves_on_eviction=when == "ON_EXIT_OR_EVICT",
        stream_output=bool(draft.read("stream_output", expressions.boolean)),
        stream_error=bool(draft.read("stream_error", expressions.boolean)),
    )


def written_stream(command: str) -> Callable[[Draft], str | None]:
    """Where `output` or `error` ends up. A remap moves it only if it is named without a folder.
    Under `output_directory` it keeps its folders."""
    stated = program.stream(command)

    def path(draft: Draft) -> str | None:
        place, commands = stated(draft), draft.form.commands
        if not place or not ("transfer_output_remaps" in commands or "output_directory" in commands):
            return place
        moves, name, folder = draft.part(transfer), draft.text(command), draft.part(program.folder)
        if not moves.sandbox or (moves.destination and not moves.streams_stay):
            return place
        if "/" not in name and (target := dict(moves.remaps).get(name)):
            name = target + name * target.endswith("/")
        return program.absolute(
            name, program.absolute(moves.destination, folder) if moves.destination else folder
        )

    return path


def _has_sandbox(whether: str | None, names_files: bool, mode: str | None) -> bool:
    if whether in ("YES", "NO"):
        return whether == "YES"
    if mode:
        return mode == "always"
    return names_files and whether is None
