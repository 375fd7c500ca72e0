"""What Linux enforces for an unprivileged process. Each limit binds the calling thread, and the
threads and processes that it starts later. Where one is not offered, nothing happens."""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

SHARED_MEMORY = "/dev/shm"

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
# By the version of Landlock that brought them: writing, removing and making each kind of file;
# moving between folders; truncating; connecting to a named socket.
_FILE_RIGHTS = {1: _WRITE_FILE | 0x1FF0, 2: 1 << 13, 3: _TRUNCATE, 9: 1 << 16}
_TCP_SINCE, _SCOPES_SINCE, _UDP_SINCE = 4, 6, 10
_NETWORK_RIGHTS = {_TCP_SINCE: 1 << 1, _UDP_SINCE: 1 << 3}
_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11

# The audit architecture; the numbers of seccomp, socket and truncate; and those of chmod, chown,
# utime, setxattr and removexattr in all their forms.
_SYSTEM_CALLS = {
    "x86_64": (
        0xC000003E,
        (317, 41, 76),
        (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280),
    ),
    "aarch64": (0xC00000B7, (277, 198, 45), (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88)),
}
_NEWER_METADATA_CALLS = (452, 463, 466)
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
# Without it, older kernels turn off speculation in a filtered process, which slows it.
_KEEP_SPECULATION = 4

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _RECEIVE_ONLY = 1, 32, 4096, 16384, 1 << 19
_MOST_MOUNTS = 2000
_PR_SET_NO_NEW_PRIVS = 38

_Instruction = tuple[int, int, int, int]


def landlock_version() -> int:
    if sys.platform == "linux":
        with suppress(OSError):
            return _call("syscall", _CREATE_RULESET, None, 0, 1)
    return 0


def restrict_files(writable: Iterable[str]) -> bool:
    """Gives whether the kernel now refuses writes anywhere else."""
    version = landlock_version()
    rights = sum(right for since, right in _FILE_RIGHTS.items() if version >= since)
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if version >= _SCOPES_SINCE else 0
    if not version or not _landlock(rights, 0, scopes, writable):
        return False
    if calls := _SYSTEM_CALLS.get(platform.machine()):
        # Landlock leaves modes, owners and times open. A filter cannot tell paths apart, and
        # linkers and copiers set these on their own files, so the calls succeed and do nothing.
        answers = dict.fromkeys((*calls[2], *_NEWER_METADATA_CALLS), 0)
        if not rights & _TRUNCATE:
            answers[calls[1][2]] = errno.EACCES
        program = [(_LOAD, 0, 0, 0)]
        for number, answer in answers.items():
            program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ERRNO | answer)]
        _filter(program)
    return True


def restrict_network() -> None:
    """Connections that are open stay so."""
    version = landlock_version()
    rights = sum(right for since, right in _NETWORK_RIGHTS.items() if version >= since)
    # Every layer forbids moving files between folders, unless it says otherwise.
    has_tcp = bool(rights) and _landlock(_FILE_RIGHTS[2], rights, 0, ["/"])
    calls = _SYSTEM_CALLS.get(platform.machine())
    if sys.platform != "linux" or not calls or (has_tcp and version >= _UDP_SINCE):
        return
    # The kinds of socket that Landlock cannot hold cannot be made at all.
    _filter(
        [
            (_LOAD, 0, 0, 0),
            (_IF_EQUAL, 0, 7, calls[1][1]),
            (_LOAD, 0, 0, 16),
            (_IF_EQUAL, 1, 0, socket.AF_INET),
            (_IF_EQUAL, 0, 4, socket.AF_INET6),
            (_LOAD, 0, 0, 24),
            (_AND, 0, 0, 0xF),
            (_IF_EQUAL, 1, 0, socket.SOCK_STREAM if has_tcp else 0),
            (_RETURN, 0, 0, _ERRNO | errno.EACCES),
        ]
    )


def make_shared_memory_private() -> bool:
    """Semaphores and shared tensors need /dev/shm, and Landlock can only open all of it. So the
    process gets an empty one, which shows what the real one held, read-only."""
    if sys.platform != "linux" or not os.path.isdir(SHARED_MEMORY):
        return False
    if not os.access(SHARED_MEMORY, os.R_OK) or len(os.listdir(SHARED_MEMORY)) > _MOST_MOUNTS:
        return False
    # Leaving a namespace is impossible, and some systems let one in but allow nothing there.
    if (child := os.fork()) == 0:
        try:
            _mount_shared_memory()
            os._exit(0)
        finally:
            os._exit(1)
    # It can still fail here, if a preloaded library has started a thread.
    with suppress(OSError):
        if os.waitpid(child, 0)[1] == 0:
            _mount_shared_memory()
            return True
    return False


def _mount_shared_memory() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)
    except OSError:
        _call("unshare", _NEW_MOUNTS | _NEW_USERS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, content in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(content)
    # From here on, no mount of ours is seen outside.
    _call("mount", None, b"/", None, _RECURSIVE | _RECEIVE_ONLY, None)
    real = os.open(SHARED_MEMORY, os.O_RDONLY)
    kept = os.statvfs(real).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _call("mount", b"tmpfs", SHARED_MEMORY.encode(), b"tmpfs", 0, None)
    for name in os.listdir(real):
        source, target = map(
            os.fsencode, (f"/proc/self/fd/{real}/{name}", f"{SHARED_MEMORY}/{name}")
        )
        try:
            if os.path.islink(source):
                os.symlink(os.readlink(source), target)
                continue
            (os.mkdir if os.path.isdir(source) else os.mknod)(target)
            _call("mount", source, target, None, _BIND | _RECURSIVE, None)
        except FileNotFoundError:
            continue
        _call("mount", None, target, None, _REMOUNT | _BIND | _READ_ONLY | kept, None)
    os.close(real)


def _landlock(files: int, network: int, scopes: int, writable: Iterable[str]) -> bool:
    try:
        ruleset = _call(
            "syscall", _CREATE_RULESET, struct.pack("QQQ", files, network, scopes), 24, 0
        )
    except OSError:
        return False
    try:
        for path in filter(os.path.exists, writable):
            rights = files if os.path.isdir(path) else files & (_WRITE_FILE | _TRUNCATE)
            place = os.open(path, os.O_PATH)
            try:
                _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, place), 0)
            finally:
                os.close(place)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    except OSError:
        return False
    finally:
        os.close(ruleset)
    return True


def _filter(body: list[_Instruction]) -> None:
    """A seccomp filter. What `body` does not answer is allowed."""
    architecture, (seccomp, *_), _ = _SYSTEM_CALLS[platform.machine()]
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 0, len(body), architecture), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    with suppress(OSError):
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        described = struct.pack("HP", len(program), ctypes.addressof(code))
        _call("syscall", seccomp, 1, _KEEP_SPECULATION, described)


def _call(name: str, *arguments: Any) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result: int = function(
        *(ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
