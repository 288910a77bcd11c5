"""What the files of a model or an adapter were like when an engine read them."""

import msgspec


class FileMark(msgspec.Struct, frozen=True, array_like=True):
    """A file that still has this size, inode and ctime still has the same contents."""

    # Its place in the model, which is the same in every copy.
    role: str
    # With its links resolved.
    path: str
    size: int
    inode: int
    ctime_ns: int


class Files(msgspec.Struct, frozen=True):
    # Empty where there is none on this machine.
    folder: str = ""
    marks: tuple[FileMark, ...] = ()
    tokenizer: tuple[FileMark, ...] = ()
    # The settings that change what is computed from them, such as the dtype.
    numerics: str = ""
