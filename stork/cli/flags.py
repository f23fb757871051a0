"""The arguments and flags that several commands share."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

Folder = Annotated[
    str | None,
    Option("--queue", metavar="FOLDER", help="The queue. Default: dagman.toml's, or your own."),
]
Wait = Annotated[bool, Option("--wait", help="Wait for the end, and exit 1 unless all went well.")]
SomeIds = Annotated[list[int] | None, Argument(metavar="[ID]...", show_default=False)]
Ends = Annotated[list[str], Argument(metavar="SRC... DEST", show_default=False)]
DryRun = Annotated[bool, Option("--dry-run", "-n", help="Show what would be done, and do nothing.")]

# Each of these puts its flag under a heading of the help.
which_files = partial(Option, rich_help_panel="Which files")
files_there = partial(Option, rich_help_panel="Files that are there already")
verifying = partial(Option, rich_help_panel="Verifying (sizes are always compared)")
tuning = partial(Option, rich_help_panel="Speed, retries and more")

FromList = Annotated[
    str | None,
    which_files(
        metavar="FILE",
        help="Take the sources from a list: a URL or path on each line, or the lines of md5sum and its kin, whose "
        "checksums are then verified. Relative paths start from SRC.",
    ),
]
Include = Annotated[
    list[str] | None,
    which_files(
        metavar="PATTERN",
        help="Only files whose path ends in this; a leading / anchors it at SRC. Takes *, **, ?, [a-z] and {a,b}. "
        "Repeatable.",
    ),
]
Exclude = Annotated[
    list[str] | None, which_files(metavar="PATTERN", help="Not such files, even if included. Repeatable.")
]
Recursive = Annotated[
    bool, which_files("--recursive", "-r", help="SRC may be a folder, though it does not end in /.")
]

SyncOnly = Annotated[
    bool, files_there("--sync-only", help="Leave alone the files that are the same already.")
]
Update = Annotated[
    bool,
    files_there("--update", "-u", help="Copy only what differs, and keep the files that are newer at DEST."),
]
ReplaceNewer = Annotated[
    bool, files_there("--replace-newer", help="Copy only what differs, also where the file at DEST is newer.")
]
IfExists = Annotated[
    str,
    files_there(
        metavar="replace|skip|fail", help="What to do when DEST exists. An equal file does not fail."
    ),
]

VerifyFilesize = Annotated[bool, verifying("--verify-filesize", help="Refuse a source that tells no size.")]
VerifyChecksum = Annotated[
    bool,
    verifying("--verify-checksum", help="Compare the checksums of both ends before a file gets its name."),
]
Checksum = Annotated[
    str | None, verifying(metavar="sha256:HEX", help="What one file must be. Also md5:, sha1: and sha512:.")
]

Bwlimit = Annotated[
    str | None,
    tuning(metavar="RATE", help="Bytes a second for this command, such as 10M. A bare number is KiB."),
]
MultiThreadStreams = Annotated[
    int | None, tuning(metavar="N", help="Connections for one file of 32 MiB or more. Default: 4.")
]
MaxRetry = Annotated[int | None, tuning(metavar="N", help="Attempts for each file, the first included.")]
RestartIn = Annotated[
    str | None, tuning(metavar="TIME", help="The longest attempt, such as 10min. The next one resumes.")
]
Mirror = Annotated[
    list[str] | None, tuning(metavar="URL", help="Another source to fall back on. Repeatable.")
]
AltProtocols = Annotated[
    str | None, tuning(metavar="PAIRS", help='Protocols to fall back on, such as "ftp-file, http-file".')
]
Inplace = Annotated[
    bool, tuning("--inplace", help="Write under the final name, for a server that cannot rename.")
]
Priority = Annotated[int, tuning(metavar="N", help="Higher goes first.")]
ReserveId = Annotated[str | None, tuning(metavar="NAME", help="The lot of reserved space to go into.")]
Log = Annotated[str | None, tuning(metavar="FILE", help="Write an HTCondor event log.")]
