"""Name the locale when it is the reason that a file cannot be read."""

import os
import sys

from robusttrain.errors import DataError


def require_encodable(path: object) -> None:
    """Under `LC_ALL=C`, Python cannot pass a Chinese file name to the system."""
    # A folder's listing gives such a name as escaped bytes.
    name = str(path).encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        raise _wrong_locale(f"The file name {name!a} cannot be used") from None


def blame_locale(error: BaseException, path: object = "") -> None:
    """Raise if the locale explains `error`, so that the file is not taken to be damaged."""
    if sys.getfilesystemencoding() == "utf-8":
        return
    if not any("\udc80" <= letter <= "\udcff" for letter in str(path)):  # else it can be opened
        require_encodable(path)
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, UnicodeEncodeError | UnicodeDecodeError) and cause.encoding == "ascii":
            raise _wrong_locale(f"{cause.object[:200]!a} cannot be read") from None
        cause = cause.__context__


def _wrong_locale(problem: str) -> DataError:
    names = ("LC_ALL", "LC_CTYPE", "LANG", "PYTHONUTF8")
    settings = " ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
    return DataError(
        f"{problem}, because the locale's encoding is {sys.getfilesystemencoding()} "
        f"({settings or 'no locale is set'}). The data is not damaged. Start the command with "
        "PYTHONUTF8=1, or with LC_ALL=C.UTF-8."
    )
