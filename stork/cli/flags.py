"""The arguments and flags that several commands share."""

from typing import Annotated

from typer import Argument, Option

Folder = Annotated[
    str | None,
    Option("--queue", metavar="FOLDER", help="The queue; by default dagman.toml's, or your own."),
]
Wait = Annotated[bool, Option("--wait", help="Wait for the end, and exit 1 unless all went well.")]
SomeIds = Annotated[list[int] | None, Argument(metavar="[ID]...", show_default=False)]
Ends = Annotated[list[str], Argument(metavar="SRC... DEST", show_default=False)]

FromList = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Take the sources from a list of URLs or paths, or from an md5sum-style manifest.",
    ),
]
Include = Annotated[list[str] | None, Option(metavar="PATTERN", help="Only such files; repeatable.")]
Exclude = Annotated[list[str] | None, Option(metavar="PATTERN", help="Not such files; repeatable.")]
DryRun = Annotated[bool, Option("--dry-run", "-n", help="Show what would be done, and do nothing.")]
Recursive = Annotated[bool, Option("--recursive", "-r", help="SRC may be a folder, though it has no /.")]
SyncOnly = Annotated[bool, Option("--sync-only", help="Leave alone the files that are the same already.")]
Update = Annotated[
    bool, Option("--update", "-u", help="As --sync-only, and keep the files that are newer at DEST.")
]
ReplaceNewer = Annotated[
    bool,
    Option("--replace-newer", help="As --sync-only, and replace files that differ though newer at DEST."),
]
IfExists = Annotated[str, Option(metavar="replace|skip|fail", help="When DEST exists.")]
VerifyFilesize = Annotated[bool, Option("--verify-filesize", help="Insist on a known size.")]
VerifyChecksum = Annotated[bool, Option("--verify-checksum", help="Compare both ends.")]
Checksum = Annotated[str | None, Option(metavar="sha256:HEX", help="What the file must be.")]
Inplace = Annotated[
    bool, Option("--inplace", help="Write under the final name, for a server that cannot rename.")
]
Bwlimit = Annotated[
    str | None, Option(metavar="RATE", help="Bytes a second for this command, as 10M; bare, KiB.")
]
Streams = Annotated[
    int | None,
    Option("--multi-thread-streams", metavar="N", help="Connections for one large file; by default 4."),
]
MaxRetry = Annotated[int | None, Option(metavar="N", help="Attempts for each file.")]
Priority = Annotated[int, Option(metavar="N", help="Higher goes first.")]
ReserveId = Annotated[str | None, Option(metavar="NAME", help="The lot to go into.")]
Log = Annotated[str | None, Option(metavar="FILE", help="An HTCondor event log.")]
