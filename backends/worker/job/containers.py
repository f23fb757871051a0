"""Turning a job's command into one that runs it in a container."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple, Sequence

from ..protocol import BAD_CONTAINER, Hold, Shape
from ..system.gpus import AMD, NVIDIA, VARIABLES, maker, render_nodes
from ..system.machine import APPTAINERS, ENGINES, find_runtime
from .container_kills import ContainerKills

# The variables that steer Podman or Docker itself, and so must not reach it with a job's values.
_OF_THE_CLIENT = re.compile(
    r"(PATH|HOME|USER|TMPDIR|(?i:(HTTPS?|NO|ALL)_PROXY))$"
    r"|(LD|XDG|DBUS|DOCKER|PODMAN|_?CONTAINERS?|REGISTRY|STORAGE|SSL_CERT)_"
)
_GPU_OPTIONS = {NVIDIA: ["--nv"], AMD: ["--rocm"]}  # Apptainer's; Intel's cards need none
# Apptainer pads the word, and its starter, which gives up with 1, always colours it.
_APPTAINER_FAULT = r"(?m)^(?:FATAL:   |\x1b\[91mERROR  : )(.+)"
_ENGINE_FAULT = r"(?m)^(?:docker|Error): (.+)"
# What the container's init says if it cannot start the program: Podman's, and Docker's.
_INIT_FAULT = (
    r"(?m)^(?:ERROR \(catatonit:\d+\): failed to exec pid1|\[FATAL tini \(\d+\)\] exec .* failed): (.+)"
)


class ContainerCommand(NamedTuple):
    words: list[str]
    environment: dict[str, str]


def why_no_runtime(image: str) -> str:
    able = "Apptainer, Podman or Docker" if image.startswith("docker://") else "Apptainer"
    return f"the image {image} needs {able}, and there is none on PATH. Install it, or load its module."


class ContainerRun:
    def __init__(self, shape: Shape, mark: str) -> None:
        assert shape.image
        runtime = find_runtime(shape.image)
        if not runtime:
            raise Hold(BAD_CONTAINER, why_no_runtime(shape.image))
        if "://" not in shape.image and not os.path.exists(shape.image):
            raise Hold(BAD_CONTAINER, f"the image {shape.image} does not exist. Check container_image.")
        self.runtime = runtime
        self._shape = shape
        self._image = shape.image
        self._mark = mark
        self._kind = os.path.basename(runtime)
        self._variables_file: str | None = None
        self._id_file: str | None = None
        self.memory_kills: ContainerKills | None = None  # Apptainer stays in our own control group

    @property
    def needs_pull(self) -> bool:
        """Docker's daemon shares its pulls by itself."""
        return "://" in self._image and self._kind != "docker"

    def close(self) -> None:
        if self.memory_kills:
            self.memory_kills.close()
        for path in filter(None, (self._variables_file, self._id_file)):
            with suppress(OSError):
                os.unlink(path)

    def wrap(
        self, command: ContainerCommand, scratch: str, folder: str, gpus: Sequence[str]
    ) -> ContainerCommand:
        """The container sees the scratch folder and the working folder, under their own paths unless the job
        names another for the first."""
        inside = self._shape.image_folder or scratch
        mounts = {folder: folder, scratch: inside}
        words = [command.words[0].replace(scratch, inside), *command.words[1:]]
        environment = {name: value.replace(scratch, inside) for name, value in command.environment.items()}
        if self._kind in APPTAINERS:
            return self._for_apptainer(ContainerCommand(words, environment), mounts, mounts[folder], gpus)
        self._id_file = f"{scratch}.id"
        self.close()  # the runtime refuses the file of an earlier start
        self.memory_kills = ContainerKills(self._id_file)
        self._variables_file = f"{scratch}.env"  # in the private folder that holds the scratch folders
        return self._for_engine(ContainerCommand(words, environment), mounts, mounts[folder], gpus)

    def start_fault(self, code: int, stderr: str) -> Hold | None:
        """The runtime's own complaint, if the failure is the runtime's and not the program's."""
        if self._kind in APPTAINERS:
            found = re.search(_APPTAINER_FAULT, stderr) if code in (1, 255) else None
        else:
            found = re.search(_ENGINE_FAULT, stderr) if code in (125, 126, 127) else None
            if unstarted := re.search(_INIT_FAULT, stderr):
                cause = f"cannot run {self._shape.executable} in {self._image}: {unstarted[1]}"
                return Hold(BAD_CONTAINER, f"{cause}. Check that the image has it, and its interpreter.")
        if not found:
            return None
        cause = found.group(1).rstrip(". ")
        return Hold(
            BAD_CONTAINER, f"cannot run the job in {self._image}: {cause} (exit {code}). Check the image."
        )

    def _for_apptainer(
        self, inner: ContainerCommand, mounts: dict[str, str], folder: str, gpus: Sequence[str]
    ) -> ContainerCommand:
        action = "exec" if inner.words[0] else "run"
        words = [self.runtime, "--silent", "--nocolor", action, "--cleanenv", "--no-eval", "--no-home"]
        if os.getuid() == 0:
            words.append("--no-privs")  # or it asks for every capability, which root often lacks
        for source, target in mounts.items():
            words += ["--mount", _mount(source, target)]
        words += ["--pwd", folder, *(_GPU_OPTIONS.get(maker(), []) if gpus else []), self._image]
        prefix = f"{self._kind.upper()}ENV_"
        passed = {prefix + name: value for name, value in inner.environment.items()}
        return ContainerCommand(words + inner.words[0 if inner.words[0] else 1 :], {**os.environ, **passed})

    def _for_engine(
        self, inner: ContainerCommand, mounts: dict[str, str], folder: str, gpus: Sequence[str]
    ) -> ContainerCommand:
        words = [self.runtime, "run", "--rm", "--interactive", "--init"]
        # SELinux would bar the mounts. Relabelling them instead would change the user's files, and fail on NFS.
        words += ["--security-opt=label=disable", "--name", self._mark, "--workdir", folder]
        words.append(f"--cidfile={self._id_file}")
        words.append("--log-driver=none")  # or all that the job prints is also kept in the host's journal
        if self._shape.chirp:
            words.append("--network=host")  # its port is on the host's loopback
        is_rootless = self._kind == "podman" and os.getuid() != 0  # Podman 4 refuses keep-id otherwise
        words += ["--userns=keep-id"] if is_rootless else ["--user", f"{os.getuid()}:{os.getgid()}"]
        for source, target in mounts.items():
            words += ["--mount", _mount(source, target)]
        environment = dict(inner.environment)
        if gpus:
            words += self._gpu_options(gpus)
            if maker() == NVIDIA:  # the container has these cards only, numbered afresh
                environment = {name: value for name, value in environment.items() if name not in VARIABLES}
        # No value stands among the arguments, which every user of the host can read.
        by_file = {name: environment.pop(name) for name in list(environment) if _OF_THE_CLIENT.match(name)}
        words.append(f"--env-file={self._write_variables(by_file)}")
        for name in environment:
            words += ["--env", name]
        name = self._image[len("docker://") :]
        words.append(full_name(name) if self._kind == "podman" else name)
        return ContainerCommand(
            words + inner.words[0 if inner.words[0] else 1 :], {**os.environ, **environment}
        )

    def _gpu_options(self, gpus: Sequence[str]) -> list[str]:
        if maker() == NVIDIA:
            by_podman = [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
            return by_podman if self._kind == "podman" else ["--gpus", f'"device={",".join(gpus)}"']
        # With the devices that we can open and no others, the job's variables count as they do outside.
        nodes = render_nodes()
        devices = [*(["/dev/kfd"] if maker() == AMD else []), *(nodes or ["/dev/dri"])]
        groups = ["keep-groups"] if self._kind == "podman" else {str(os.stat(node).st_gid) for node in nodes}
        return [*(f"--device={path}" for path in devices), *(f"--group-add={group}" for group in groups)]

    def _write_variables(self, variables: dict[str, str]) -> str:
        assert self._variables_file
        for name, value in variables.items():
            if "\n" in value or "\r" in value:
                cause = f"{self._kind} cannot be given a line break in the variable {name}"
                raise Hold(BAD_CONTAINER, f"{cause}. Take it out of `environment`.")
        with open(os.open(self._variables_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.writelines(os.fsencode(f"{name}={value}\n") for name, value in variables.items())
        return self._variables_file


def full_name(image: str) -> str:
    """The image that Docker means by this name. Podman would ask at a terminal, or try other registries."""
    first, slash, _ = image.partition("/")
    if slash and (first == "localhost" or "." in first or ":" in first):
        return image
    return f"docker.io/{image}" if slash else f"docker.io/library/{image}"


def remove(runtime: str, mark: str) -> None:
    """End a container that belongs to a daemon, and so lives on when its client is killed."""
    import subprocess

    if os.path.basename(runtime) in ENGINES:
        for words in (["kill"], ["rm", "--force"]):  # Podman's rm alone would add a grace period of its own
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run([runtime, *words, mark], capture_output=True, timeout=25)


def _mount(source: str, target: str) -> str:
    fields = (f"source={source}", f"destination={target}")
    return ",".join(["type=bind", *('"' + field.replace('"', '""') + '"' for field in fields)])
